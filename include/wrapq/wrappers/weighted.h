#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// What Linear, Conv and Embedding share: a `Layer`, and its weight in the form that runs fastest.
class WRAPQ_API WeightedWrapper : public Wrapper {
 public:
  WeightedWrapper(std::string name, Layer::Kind kind, Tensor weight, Tensor bias);

  Layer* layer() override { return &layer_; }
  const Tensor& weight() const { return layer_.weight; }
  const Tensor& bias() const { return layer_.bias; }

  /// Keep a float copy of the weight between calls. A model too large for that turns it off.
  bool keeps_float_weight = true;

 protected:
  /// The ways in which a weight is kept ready.
  enum class Form : std::uint8_t { values, packed_for_gemm, sums_of_codes };

  /// Lets `convert` name the layers that calibration never reached.
  void note_call();
  /// Whether a call on `x` must be made of plain ops, for a tap, for gradients or in training.
  bool needs_plain_ops(const Tensor& x) const;
  /// The weight as the layer uses it: rounded if the quantizer says so, and of type `dtype`.
  Tensor effective_weight(at::ScalarType dtype);
  Tensor effective_bias(at::ScalarType dtype) const;
  /// The result of `make`, kept until the weight, its codes or `form` change.
  Tensor cached(Form form, at::ScalarType dtype, const std::function<Tensor()>& make);

  Layer layer_;
  /// Brings the codes up to date, one thread at a time. Returns their quantizer, or for a weight on a GPU a
  /// copy that is kept there.
  std::shared_ptr<const Quantizer> current_codes();

 private:
  struct CacheKey {
    const void* data = nullptr;
    int64_t version = 0;
    int64_t revision = 0;
    Form form = Form::values;
    at::ScalarType dtype = at::kFloat;
    bool operator==(const CacheKey&) const = default;
  };
  std::mutex caching_;
  CacheKey key_;
  Tensor cache_;
  std::shared_ptr<const Quantizer> codes_;
  int64_t codes_revision_ = 0;
};

}  // namespace wrapq
