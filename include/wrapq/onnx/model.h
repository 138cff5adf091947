#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "wrapq/core/model.h"
#include "wrapq/onnx/runtime.h"

namespace wrapq {

/// An input or an output of an ONNX model.
struct OnnxValue {
  std::string name;
  /// Unset for what is no tensor of numbers.
  std::optional<at::ScalarType> dtype;
  /// Sizes, or the names of dynamic ones, which may be empty. Unset if even the rank is unknown.
  std::optional<std::vector<std::variant<int64_t, std::string>>> shape;
};

/// A node that has a weight or a quantizer.
struct OnnxNode {
  std::string name;
  std::string op_type;
  std::vector<std::string> quantizers;
  /// Why a weighted node, or its input, is not quantized. Empty if both are as the recipe says.
  std::string float_reason;
};

/// An ONNX file as a Model. It computes in `runtime`: once converted, with the graph that export writes.
///
/// A batch gives the inputs by name, or in their order.
class WRAPQ_API OnnxModel : public Model {
 public:
  OnnxModel(const std::filesystem::path& path, std::shared_ptr<Runtime> runtime);
  OnnxModel(const OnnxModel&) = delete;
  OnnxModel& operator=(const OnnxModel&) = delete;
  ~OnnxModel() override;

  /// The file as it was read, whatever was done to this since. It shares the weights, which nothing changes.
  std::unique_ptr<OnnxModel> float_copy() const;

  /// The model's file, and then those of its external data.
  const std::vector<std::filesystem::path>& files() const;
  const std::vector<OnnxValue>& inputs() const;
  const std::vector<OnnxValue>& outputs() const;
  std::vector<OnnxNode> nodes();
  /// Every output that is a tensor of numbers, in the order of `outputs()`.
  std::vector<std::pair<std::string, Tensor>> forward(const Batch& batch);

  struct LayerTime {
    /// The layer that the kernel is, or that it follows. Empty before the first.
    std::string layer;
    bool is_layer = false;
    KernelTime kernel;
  };
  /// Where the float model's time goes, as the runtime tells it.
  std::vector<LayerTime> profile(const Batch& batch);

  std::vector<Site*> sites() override;
  std::vector<Layer*> layers() override;
  std::vector<std::string> bare_layers() override;
  void place_for_target(const Target& target, const SiteFilter& is_skipped) override;
  std::vector<Tensor> run(const Batch& batch) override;
  std::vector<Tensor> run_unrounded(const Batch& batch) override;
  std::vector<Group> groups() override;
  std::vector<ChannelSpace> channel_spaces() override;
  std::vector<Batch> split(const Batch& batch) override;
  void observe(const Batch& batch) override;
  std::string describe() const override;
  std::shared_ptr<Preparation> preparation() override { return preparation_; }
  void set_preparation(std::shared_ptr<Preparation> preparation) override;

  /// For the library's own use.
  struct Contents;
  explicit OnnxModel(std::unique_ptr<Contents> contents);
  Contents& contents() const { return *contents_; }

 private:
  std::vector<std::pair<std::string, Tensor>> outputs_for(const Batch& batch, bool as_exported);

  std::unique_ptr<Contents> contents_;
  std::shared_ptr<Preparation> preparation_;
};

/// A node that reads a dequantized tensor, with the types of its operands' codes as ONNX names them.
struct QuantizedNode {
  std::string name;
  std::string op_type;
  /// Each is empty where that operand is float or absent.
  std::string activation;
  std::string weights;
  std::string bias;
};

/// Reads them from any tool's file.
WRAPQ_API std::vector<QuantizedNode> quantized_nodes(const std::filesystem::path& path);

/// Whether a node of this type shows that its file is already quantized.
WRAPQ_API bool is_quantized_op(std::string_view op);

}  // namespace wrapq
