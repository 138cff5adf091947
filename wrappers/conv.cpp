#include "wrapq/wrappers/conv.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/pad.h>
#include <torch/nn/modules/conv.h>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

template <size_t Axes>
std::vector<int64_t> per_axis(const torch::ExpandingArray<Axes>& values) {
  return {values->begin(), values->end()};
}

template <size_t Axes>
ConvOptions conv_options(const torch::nn::detail::ConvNdOptions<Axes>& given) {
  const auto* padding = std::get_if<torch::ExpandingArray<Axes>>(&given.padding());
  const auto& mode = given.padding_mode();
  namespace names = torch::enumtype;
  return {.stride = per_axis(given.stride()),
          .padding = padding != nullptr ? per_axis(*padding) : std::vector<int64_t>(Axes),
          .dilation = per_axis(given.dilation()),
          .output_padding = per_axis(given.output_padding()),
          .groups = given.groups(),
          .transposed = given.transposed(),
          .same_padding = std::holds_alternative<names::kSame>(given.padding()),
          .padding_mode = std::holds_alternative<names::kReflect>(mode)     ? "reflect"
                          : std::holds_alternative<names::kReplicate>(mode) ? "replicate"
                          : std::holds_alternative<names::kCircular>(mode)  ? "circular"
                                                                            : "zeros"};
}

void fill_axes(std::vector<int64_t>& values, int64_t axes, int64_t usual, std::string_view name) {
  if (values.size() <= 1) values.assign(axes, values.empty() ? usual : int64_t{values.front()});
  if (std::ssize(values) != axes)
    fail("QuantConv: {} has {} entries for {} axes.", name, values.size(), axes);
}

}  // namespace

QuantConvImpl::QuantConvImpl(const torch::nn::Conv1d& conv)
    : QuantConvImpl(conv->weight, conv->bias, conv_options(conv->options)) {}
QuantConvImpl::QuantConvImpl(const torch::nn::Conv2d& conv)
    : QuantConvImpl(conv->weight, conv->bias, conv_options(conv->options)) {}
QuantConvImpl::QuantConvImpl(const torch::nn::Conv3d& conv)
    : QuantConvImpl(conv->weight, conv->bias, conv_options(conv->options)) {}
QuantConvImpl::QuantConvImpl(const torch::nn::ConvTranspose1d& conv)
    : QuantConvImpl(conv->weight, conv->bias, conv_options(conv->options)) {}
QuantConvImpl::QuantConvImpl(const torch::nn::ConvTranspose2d& conv)
    : QuantConvImpl(conv->weight, conv->bias, conv_options(conv->options)) {}
QuantConvImpl::QuantConvImpl(const torch::nn::ConvTranspose3d& conv)
    : QuantConvImpl(conv->weight, conv->bias, conv_options(conv->options)) {}

QuantConvImpl::QuantConvImpl(Tensor weight, Tensor bias, ConvOptions options)
    : WeightedWrapper("QuantConv",
                      options.transposed ? Layer::Kind::transposed_convolution : Layer::Kind::convolution,
                      std::move(weight), std::move(bias)),
      options_(std::move(options)) {
  const int64_t axes = layer_.weight.dim() - 2;
  if (axes < 1 || axes > 3) fail("QuantConv takes one to three spatial axes, and this weight has {}.", axes);
  fill_axes(options_.stride, axes, 1, "stride");
  fill_axes(options_.padding, axes, 0, "padding");
  fill_axes(options_.dilation, axes, 1, "dilation");
  fill_axes(options_.output_padding, axes, 0, "output_padding");

  bool uneven = false;
  for (int64_t axis = axes - 1; axis >= 0; --axis) {
    const int64_t total = options_.same_padding ? options_.dilation[axis] * (layer_.weight.size(axis + 2) - 1)
                                                : 2 * options_.padding[axis];
    options_.padding[axis] = total / 2;
    outer_padding_.insert(outer_padding_.end(), {total / 2, total - total / 2});
    uneven = uneven || total % 2 != 0;
  }
  if (uneven || options_.padding_mode != "zeros") {
    options_.padding.assign(axes, 0);
  } else {
    outer_padding_.clear();
  }
  layer_.window = {options_.stride, options_.padding, options_.dilation, options_.groups};
  layer_.window.padding.insert(layer_.window.padding.end(), options_.padding.begin(), options_.padding.end());
}

Tensor QuantConvImpl::forward(const Tensor& x) {
  if (x.dim() + 1 == weight().dim()) return forward(x.unsqueeze(0)).squeeze(0);
  note_call();
  // Padding comes first, so that a runtime finds the quantizer right before the convolution.
  const std::string mode = options_.padding_mode == "zeros" ? "constant" : options_.padding_mode;
  const Tensor input = layer_.input_site(outer_padding_.empty() ? x : at::pad(x, outer_padding_, mode));
  return layer_.output_site(at::convolution(
      input, effective_weight(x.scalar_type()), effective_bias(x.scalar_type()), options_.stride,
      options_.padding, options_.dilation, options_.transposed, options_.output_padding, options_.groups));
}

}  // namespace wrapq
