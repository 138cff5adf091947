// The gradients of fake_quantize. With q = x / scale and r the rounded q:
//   for x, the straight-through estimator (Bengio et al. 2013): 1, or 0 where clipped;
//   for the scale, that of LSQ (Esser et al. 2020): r - q, or r where clipped.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/ops/backend.h"
#include "core/ops/slicing.h"
#include "wrapq/kernels/format.h"

namespace wrapq::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Scales or zero points as float32 that broadcasts against `x`.
Tensor spread_over(const Tensor& x, const Tensor& values, const Slicing& slicing) {
  Tensor spread = values.to(x.device(), at::kFloat);
  if (spread.numel() == 1) return spread.reshape({});
  spread = spread.reshape(slicing.shape);
  if (slicing.group_size == 0) return spread;
  return spread.repeat_interleave(slicing.group_size, -1).narrow(-1, 0, x.size(-1));
}

Tensor sum_by_slice(Tensor values, const Slicing& slicing) {
  if (slicing.group_size > 0) {
    const int64_t missing = slicing.shape.back() * slicing.group_size - values.size(-1);
    values =
        at::constant_pad_nd(values, {0, missing}).unflatten(-1, {slicing.shape.back(), slicing.group_size});
    values = values.sum(-1);
  }
  return values.sum_to_size(slicing.shape);
}

class StraightThrough : public torch::autograd::Function<StraightThrough> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& scale,
                        const OptionalTensor& zero_point, std::string_view format,
                        std::optional<int64_t> axis, int64_t group_size) {
    context->save_for_backward({x, scale, zero_point.value_or(Tensor())});
    context->saved_data["format"] = std::string(format);
    context->saved_data["axis"] = axis;
    context->saved_data["group_size"] = group_size;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return fake_quantize(x, format, scale, zero_point, axis, group_size);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    auto& options = context->saved_data;
    const bool for_scale = context->needs_input_grad(1);
    const auto [x_grad, scale_grad] = fake_quantize_backward(
        grads[0], saved[0], options["format"].toStringRef(), saved[1],
        saved[2].defined() ? OptionalTensor(saved[2]) : std::nullopt, options["axis"].toOptional<int64_t>(),
        options["group_size"].toInt(), for_scale);
    return {x_grad, for_scale ? scale_grad : Tensor(), {}, {}, {}, {}};
  }
};

}  // namespace

Tensor differentiable_fake_quantize(const Tensor& x, std::string_view format, const Tensor& scale,
                                    const OptionalTensor& zero_point, std::optional<int64_t> axis,
                                    int64_t group_size) {
  if (at::GradMode::is_enabled() && (x.requires_grad() || scale.requires_grad())) {
    return StraightThrough::apply(x, scale, zero_point, format, axis, group_size);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return fake_quantize(x, format, scale, zero_point, axis, group_size);
}

TensorPair infer_backward(const Tensor&, const Tensor& x, std::string_view, const Tensor& scale,
                          const OptionalTensor&, std::optional<int64_t>, int64_t, bool for_scale) {
  return {at::empty_like(x), for_scale ? at::empty_like(scale) : at::empty({0}, scale.options())};
}

TensorPair compute_backward(const Tensor& grad, const Tensor& x, std::string_view name, const Tensor& scale,
                            const OptionalTensor& zero_point, std::optional<int64_t> axis, int64_t group_size,
                            bool for_scale) {
  const auto [x_grad, scale_grad] =
      infer_backward(grad, x, name, scale, zero_point, axis, group_size, for_scale);
  const Format format = Format::named(name);
  const Slicing slicing = slicing_by_scale("fake_quantize", x, scale, axis, group_size);
  const Tensor quotient = x.to(at::kFloat) / spread_over(x, scale, slicing);
  Tensor code = format.is_integer() ? quotient.round() : quotient;
  if (zero_point && zero_point->defined()) code = code + spread_over(x, *zero_point, slicing);
  const Tensor kept = code.ge(format.lowest()).logical_and(code.le(format.highest()));
  x_grad.copy_(at::where(kept, grad, 0));
  if (for_scale) {
    const Tensor unit = at::ones(scale.sizes(), quotient.options());
    const Tensor rounded = fake_quantize(quotient, name, unit, zero_point, axis, group_size);
    const Tensor slope = rounded - at::where(kept, quotient, 0);
    scale_grad.copy_(sum_by_slice(slope * grad, slicing).reshape(scale.sizes()));
  }
  return {x_grad, scale_grad};
}

}  // namespace wrapq::ops
