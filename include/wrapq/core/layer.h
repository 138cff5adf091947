#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/core/site.h"
#include "wrapq/core/target.h"

namespace wrapq {

/// Changes with every write to `tensor` that autograd would see.
inline int64_t version_of(const Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

/// A weighted layer as algorithms see it, whichever framework runs it.
class WRAPQ_API Layer {
 public:
  enum class Kind : std::uint8_t { linear, convolution, transposed_convolution, embedding };

  /// Where a convolution's kernel lies on its input. `padding` lists every start, and then every end.
  struct Window {
    std::vector<int64_t> stride;
    std::vector<int64_t> padding;
    std::vector<int64_t> dilation;
    int64_t groups = 1;
  };

  Layer(Kind kind, Tensor weight, Tensor bias = {});

  /// The weight and bias to round: in float32, and as steps have transformed them. The bias may be undefined.
  Tensor float_weight(std::optional<at::Device> device = {}) const;
  Tensor float_bias() const;
  /// The bias that goes with the rounded weight.
  Tensor corrected_bias() const;
  /// The weight to round while it is trained.
  Tensor trained_weight() const;
  bool is_training() const { return weight_site.rounds() && weight_site.quantizer->training; }
  bool is_transformed() const { return !input_transform.empty() || !output_transform.empty(); }

  /// Whether the outputs can be divided, a channel at a time, with no change to the codes.
  bool can_divide_outputs() const;
  void divide_outputs(const Tensor& factor);

  /// Shows `values`, this layer's weight, to its quantizer, with the room that the target's kernels need.
  void observe_weight(const Tensor& values);
  /// Keeps the codes of `values` under the frozen scales.
  void round_weight(const Tensor& values);
  /// Rounds again if the model's weight was changed since, as by training.
  void refresh_codes();
  /// Rounds the weight as it is now, on the frozen scales.
  void round_changed_weight();

  /// Whether input and weight are rounded as 8-bit integer kernels take them.
  bool has_integer_operands() const;
  /// The same, for an input whose scale is found as it passes.
  bool has_dynamic_operands() const;
  /// The scale of the int32 bias that the target wants, one an output channel, or undefined for a float bias.
  Tensor bias_scale() const;
  /// Whether that scale is too fine for the bias, as may be if the weight's was chosen before the input's.
  bool bias_overflows() const;
  /// The block in which the target rounds this layer's float input by itself, or 0.
  int64_t runtime_input_block() const;

  Kind kind;
  std::string name;
  /// The model's own parameters. wrapq never writes to them.
  Tensor weight;
  Tensor bias;
  /// Whether nothing can write to the weight, so that its codes never go stale.
  bool weight_is_fixed = false;
  /// Whether the model also reads the float weight itself.
  bool is_read_directly = false;
  /// Whether it was called between `prepare` and `convert`, where the model can tell.
  bool has_run = false;
  /// Whether the input comes from a norm with a gain, or also a shift, that only this layer's group reads.
  bool follows_gain = false;
  bool follows_shift = false;
  /// The name of the batch norm that begins `output_transform`, if any.
  std::string folded_norm;
  Window window;
  Site input_site{Role::input};
  Site weight_site{Role::weight};
  Site output_site{Role::other};
  /// Set by `prepare`.
  const Target* target = nullptr;

  /// What has been done to the input, which its weight undoes, and what its weight does to its output.
  Transform input_transform;
  Transform output_transform;
  /// Added to the bias, to make up for what is subtracted from the input.
  Tensor bias_offset;
  /// Added as well, while the weight is rounded.
  Tensor bias_correction;
  /// Added to the weight in training, so that it starts from the codes that steps chose.
  Tensor training_offset;

  struct StandIn {
    Tensor weight;
    Tensor bias;
  };
  /// While calibration works on a Linear, what it computes with.
  std::optional<StandIn> stand_in;

  /// How much the model's predictions depend on a Linear's output. Empty unless a step has measured it.
  struct Sensitivity {
    /// The curvature of the loss, as square blocks along the diagonal of [out, out].
    std::vector<Tensor> curvature;
    /// What plain rounding would cost at each row of each sample: the fitted ones, then those held out.
    std::vector<Tensor> row_costs;
  };
  /// Kept only until its group is fitted.
  Sensitivity sensitivity;

  /// Whether neighbouring codes must sum to at most 128.
  bool bounds_codes() const;
  /// Takes the model's weight as it is now for the one that the codes stand for.
  void mark_rounded();

 private:
  bool has_byte_operands() const;
  bool has_integer_bias() const;
  Tensor fingerprint() const;

  const void* rounded_identity_ = nullptr;
  int64_t rounded_version_ = 0;
  Tensor rounded_fingerprint_;
};

}  // namespace wrapq
