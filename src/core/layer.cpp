#include "wrapq/core/layer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linspace.h>
#include <c10/core/GradMode.h>

#include <array>
#include <ranges>

#include "core/devices.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

/// 255 times this is the most that 16 bits hold.
constexpr int kLargestPairSum = 128;
/// It leaves most of int32 for the products.
constexpr double kBiasRoom = 1 << 29;

bool is_narrow_integer(const Site& site) {
  if (!site.quantizer || !site.quantizer->enabled) return false;
  const Format format = Format::named(site.quantizer->spec().format);
  return format.is_integer() && format.bits <= 8;
}

Tensor sum_of_defined(const Tensor& own, const Tensor& added, at::Device device) {
  if (!added.defined()) return own;
  return own.defined() ? own + moved_to(added, device) : moved_to(added, device);
}

/// What the weight, as it is now, makes of all that is subtracted from its input.
Tensor offset_of_weight(const Layer& layer) {
  const Tensor weight = layer.weight.to(at::kFloat);
  Tensor centre = weight.new_zeros({weight.size(1)});
  for (const ChannelOp& op : std::views::reverse(layer.input_transform)) {
    const Tensor values = op.values.to(weight.device());
    centre = op.kind == ChannelOp::Kind::subtract ? centre + values
             : op.kind == ChannelOp::Kind::divide ? centre * values
                                                  : apply_transform(inverse_transform({op}), centre);
  }
  return transform_rows(layer.output_transform, weight.mv(centre).unsqueeze(1)).squeeze(1);
}

/// The kept offset goes with the codes. A weight that is read, or trained, in float needs its own.
Tensor current_offset(const Layer& layer) {
  if (!layer.bias_offset.defined()) return {};
  if (!layer.weight_site.rounds() || layer.is_training()) return offset_of_weight(layer);
  if (!layer.weight.requires_grad() || !c10::GradMode::is_enabled()) return layer.bias_offset;
  const Tensor own = offset_of_weight(layer);
  return layer.bias_offset.to(own.device()) + (own - own.detach());
}

/// The even and the odd columns, without a last one that has no neighbour.
std::pair<Tensor, Tensor> neighbouring_columns(const Tensor& matrix) {
  const int64_t paired = matrix.size(1) / 2 * 2;
  return {matrix.slice(1, 0, paired, 2), matrix.slice(1, 1, paired, 2)};
}

/// The matrix whose neighbouring columns a kernel multiplies together. A convolution's channels come last.
Tensor in_kernel_order(const Tensor& values, at::IntArrayRef shape) {
  return values.reshape(shape).movedim(1, -1).flatten(1);
}

/// Scales leave room for the bound, so this only mends weights that moved after their scales were fixed.
Tensor bounded_codes(const Tensor& codes) {
  const Tensor wide = in_kernel_order(codes, codes.sizes()).to(at::kShort);
  const auto [even, odd] = neighbouring_columns(wide);
  const Tensor sums = even + odd;
  const Tensor excess = sums - sums.clamp(-kLargestPairSum, kLargestPairSum);
  const Tensor share = excess.div(2, "trunc");
  even.sub_(share);
  odd.sub_(excess - share);
  return wide.to(codes.scalar_type()).reshape(codes.movedim(1, -1).sizes()).movedim(-1, 1);
}

}  // namespace

Layer::Layer(Kind kind, Tensor weight, Tensor bias)
    : kind(kind), weight(std::move(weight)), bias(std::move(bias)) {
  weight_site.channel_axis = kind == Kind::transposed_convolution ? 1 : 0;
  if (kind == Kind::embedding) weight_site.role = Role::table;
  if (kind == Kind::convolution || kind == Kind::transposed_convolution) {
    input_site.channel_axis = output_site.channel_axis = 1 - this->weight.dim();
    // Tokens run along a 1-D convolution's last axis. Images have none, so theirs is past the end.
    input_site.token_axis = output_site.token_axis = this->weight.dim() == 3 ? 2 : this->weight.dim();
  }
}

Tensor Layer::float_weight(std::optional<at::Device> device) const {
  Tensor values =
      absorb_transform(input_transform, weight.to(device.value_or(weight.device())).to(at::kFloat));
  if (kind != Kind::transposed_convolution || output_transform.empty())
    return transform_rows(output_transform, values);
  return transform_rows(output_transform, values.transpose(0, 1)).transpose(0, 1).contiguous();
}

Tensor Layer::trained_weight() const {
  return sum_of_defined(float_weight(), training_offset, weight.device());
}

Tensor Layer::float_bias() const {
  const bool needs_zeros = !bias.defined() && !folded_norm.empty();
  const Tensor own = needs_zeros ? weight.new_zeros({weight.size(weight_site.channel_axis)}) : bias;
  return sum_of_defined(own.defined() ? apply_transform(output_transform, own.to(at::kFloat)) : own,
                        current_offset(*this), weight.device());
}

Tensor Layer::corrected_bias() const {
  return sum_of_defined(float_bias(), bias_correction, weight.device());
}

bool Layer::can_divide_outputs() const {
  if (!weight_site.quantizer) return true;
  const Spec& spec = weight_site.quantizer->spec();
  return !spec.power_of_two && !spec.float16_scale && !spec.fp8_scale &&
         spec.granularity != Granularity::tensor && spec.axis.value_or(0) == 0;
}

void Layer::divide_outputs(const Tensor& factor) {
  output_transform.push_back({ChannelOp::Kind::divide, factor});
  for (Tensor* added : {&bias_offset, &bias_correction}) {
    if (added->defined()) *added = *added / factor;
  }
  if (weight_site.quantizer && weight_site.quantizer->has_codes()) weight_site.quantizer->divide_rows(factor);
}

bool Layer::has_integer_operands() const {
  return has_byte_operands() && !input_site.quantizer->spec().dynamic;
}

bool Layer::has_dynamic_operands() const {
  return has_byte_operands() && input_site.quantizer->spec().dynamic;
}

bool Layer::has_byte_operands() const {
  if (!is_narrow_integer(input_site) || !is_narrow_integer(weight_site)) return false;
  const Spec& weights = weight_site.quantizer->spec();
  const bool by_output =
      weights.granularity == Granularity::channel && weights.axis == weight_site.channel_axis;
  return input_site.quantizer->spec().granularity == Granularity::tensor &&
         (by_output || weights.granularity == Granularity::tensor);
}

bool Layer::bounds_codes() const {
  return target != nullptr && target->saturating_products && kind != Kind::transposed_convolution &&
         has_byte_operands() && weight_site.quantizer->spec().format == "int8";
}

bool Layer::has_integer_bias() const {
  return target != nullptr && target->integer_convolution_output && kind != Kind::linear &&
         (bias.defined() || bias_correction.defined() || !folded_norm.empty()) && has_integer_operands() &&
         input_site.rounds();
}

Tensor Layer::bias_scale() const {
  if (!has_integer_bias() || !weight_site.rounds() || is_training()) return {};
  const Tensor scale = moved_to(weight_site.quantizer->scale().flatten(), weight.device());
  const int64_t outputs =
      kind == Kind::transposed_convolution ? weight.size(1) * window.groups : weight.size(0);
  return scale.repeat(outputs / scale.numel()) * moved_to(input_site.quantizer->scale(), weight.device());
}

bool Layer::bias_overflows() const {
  const Tensor scale = bias_scale();
  return scale.defined() && (corrected_bias().detach().abs() > scale * (2 * kBiasRoom)).any().item<bool>();
}

int64_t Layer::runtime_input_block() const {
  if (target == nullptr || target->weight_only_block == 0 || kind != Kind::linear) return 0;
  if (input_site.rounds() || output_site.rounds() || !weight_site.rounds() ||
      !is_narrow_integer(weight_site)) {
    return 0;
  }
  const int64_t group = weight_site.quantizer->spec().group_size;
  // There is no such kernel for a scale on each input column.
  if (group == 0) return weight_site.quantizer->spec().axis == 1 ? 0 : target->weight_only_block;
  const bool has_kernel = group >= 16 && group <= 256 && (group & (group - 1)) == 0;
  return has_kernel ? group : 0;
}

void Layer::observe_weight(const Tensor& values) {
  Quantizer& quantizer = *weight_site.quantizer;
  quantizer.observe(values);
  const float highest = Format::named(quantizer.spec().format).highest();
  if (bounds_codes() && weight.numel() > weight.size(0)) {
    const auto [even, odd] = neighbouring_columns(in_kernel_order(values, weight.sizes()));
    std::vector<int64_t> shape(values.dim(), 1);
    shape[0] = values.size(0);
    shape[1] = -1;
    quantizer.cover((even + odd).reshape(shape));
  }
  if (has_integer_bias()) {
    std::vector<int64_t> shape(values.dim(), 1);
    shape[weight_site.channel_axis] = values.size(weight_site.channel_axis);
    const Tensor largest =
        corrected_bias().detach().abs().view({-1, shape[weight_site.channel_axis]}).amax(0);
    quantizer.cover(
        (largest * (highest / kBiasRoom / input_site.quantizer->scale().item<double>())).view(shape));
  }
}

void Layer::round_weight(const Tensor& values) {
  const Tensor codes = weight_site.quantizer->quantize(values.detach());
  weight_site.quantizer->set_codes(bounds_codes() ? bounded_codes(codes) : codes);
  mark_rounded();
}

void Layer::mark_rounded() {
  rounded_identity_ = weight.unsafeGetTensorImpl();
  rounded_version_ = version_of(weight);
  if (!weight_is_fixed) rounded_fingerprint_ = fingerprint();
}

void Layer::refresh_codes() {
  if (rounded_identity_ == weight.unsafeGetTensorImpl() && rounded_version_ == version_of(weight)) return;
  // Loading the same values again, even through a half type, must not throw away codes that a step found.
  const Tensor now = fingerprint()[0];
  if (rounded_fingerprint_.defined() && (rounded_fingerprint_ == now).all(1).any().item<bool>()) {
    rounded_identity_ = weight.unsafeGetTensorImpl();
    rounded_version_ = version_of(weight);
  } else {
    TORCH_WARN_ONCE("the weight of '", name,
                    "' has changed since convert. Changed weights are rounded plainly on their old scales, "
                    "which loses what steps such as GPTQ gained. To keep that, quantize the changed model, "
                    "or train after begin_training.");
    round_changed_weight();
    bias_correction = Tensor();
  }
}

void Layer::round_changed_weight() {
  round_weight(trained_weight());
  if (bias_offset.defined()) bias_offset = offset_of_weight(*this).cpu();
}

Tensor Layer::fingerprint() const {
  // Each device sums in its own order, so a weight that has moved is judged where it was before.
  const at::Device device = rounded_fingerprint_.defined() ? rounded_fingerprint_.device() : weight.device();
  const int64_t step = device.is_cpu() ? 256 : 8192;
  const Tensor matrix = weight.detach().flatten(1);
  const Tensor ramp = at::linspace(1, 2, matrix.size(1), at::TensorOptions(device).dtype(at::kFloat));
  constexpr std::array kPassedThrough{at::kFloat, at::kHalf, at::kBFloat16};
  Tensor sums = ramp.new_empty({std::ssize(kPassedThrough), matrix.size(0)});
  for (int64_t row = 0; row < matrix.size(0); row += step) {
    const Tensor part = matrix.slice(0, row, row + step).to(device);
    for (int64_t i = 0; i < sums.size(0); ++i)
      sums[i].slice(0, row, row + step).copy_(part.to(kPassedThrough[i]).to(at::kFloat).mul(ramp).sum(1));
  }
  return sums;
}

}  // namespace wrapq
