#pragma once

#include <string>
#include <vector>

#include "wrapq/wrappers/weighted.h"

namespace torch::nn {
class Conv1d;
class Conv2d;
class Conv3d;
class ConvTranspose1d;
class ConvTranspose2d;
class ConvTranspose3d;
}  // namespace torch::nn

namespace wrapq {

/// A convolution's settings. Each list has one entry a spatial axis.
struct ConvOptions {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  /// Only for transposed convolutions.
  std::vector<int64_t> output_padding;
  int64_t groups = 1;
  bool transposed = false;
  /// Pad so that the output is as large as the input, whatever `padding` says.
  bool same_padding = false;
  /// "zeros", "reflect", "replicate" or "circular".
  std::string padding_mode = "zeros";
};

/// A convolution over one to three axes, transposed or not.
class WRAPQ_API QuantConvImpl : public WeightedWrapper {
 public:
  explicit QuantConvImpl(const torch::nn::Conv1d& conv);
  explicit QuantConvImpl(const torch::nn::Conv2d& conv);
  explicit QuantConvImpl(const torch::nn::Conv3d& conv);
  explicit QuantConvImpl(const torch::nn::ConvTranspose1d& conv);
  explicit QuantConvImpl(const torch::nn::ConvTranspose2d& conv);
  explicit QuantConvImpl(const torch::nn::ConvTranspose3d& conv);
  QuantConvImpl(Tensor weight, Tensor bias, ConvOptions options);

  Tensor forward(const Tensor& x);
  /// With every list filled in, and without the padding that comes before the convolution.
  const ConvOptions& options() const { return options_; }
  const std::vector<int64_t>& outer_padding() const { return outer_padding_; }

 private:
  ConvOptions options_;
  /// Padding that the convolution itself cannot do, in the order of `at::pad`.
  std::vector<int64_t> outer_padding_;
};
TORCH_MODULE(QuantConv);

}  // namespace wrapq
