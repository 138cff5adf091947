#include "wrapq/wrappers/linear.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <torch/nn/modules/linear.h>

#include "core/devices.h"
#include "core/gpu_gemm.h"
#include "wrapq/core/error.h"
#include "wrapq/core/gemm.h"

namespace wrapq {
namespace {

struct InputCodes {
  Tensor codes;
  Scaling scaling;
};

/// oneDNN wants uint8, and cuBLAS int8. Both are the same numbers, with the zero point moved by half the
/// range.
InputCodes codes_for_gemm(const Tensor& x, const Quantizer& quantizer) {
  const std::string& own = quantizer.spec().format;
  const std::string format = !own.ends_with("int8") ? own : x.is_cpu() ? "uint8" : "int8";
  Scaling scaling = quantizer.scaling();
  if (format != own) scaling.zero_point = scaling.zero_point + (x.is_cpu() ? 128 : -128);
  return {quantize_tensor(x, format, scaling.scale, scaling.zero_point), scaling};
}

bool is_static_e4m3(const Spec& spec) {
  return !spec.dynamic && Format::named(spec.format).kind == Format::Kind::e4m3;
}

Tensor round_as_runtime(const Tensor& x, int64_t block) {
  const Spec spec{.format = "int8", .granularity = Granularity::group, .group_size = block, .dynamic = true};
  return round_on_own_range(x, spec);
}

}  // namespace

QuantLinearImpl::QuantLinearImpl(const torch::nn::Linear& linear)
    : QuantLinearImpl(linear->weight, linear->bias) {}

QuantLinearImpl::QuantLinearImpl(Tensor weight, Tensor bias)
    : WeightedWrapper("QuantLinear", Layer::Kind::linear, std::move(weight), std::move(bias)) {}

Tensor QuantLinearImpl::forward(const Tensor& x) { return project(x, {this}).front(); }

void QuantLinearImpl::mark_as_head() {
  layer_.weight_site.role = Role::table;
  layer_.input_site.role = layer_.output_site.role = Role::optional;
}

void QuantLinearImpl::share_input(std::initializer_list<QuantLinearImpl*> readers) {
  const Site* first = &(*readers.begin())->layer_.input_site;
  for (QuantLinearImpl* reader : readers) {
    if (&reader->layer_.input_site != first) reader->layer_.input_site.leader = first;
  }
}

std::vector<Tensor> QuantLinearImpl::project(const Tensor& input,
                                             std::initializer_list<QuantLinearImpl*> readers) {
  const Layer& first = (*readers.begin())->layer_;
  if (input.dim() == 0 || input.size(-1) != first.weight.size(1)) {
    fail("the Linear '{}' takes {} features, and its input has {}.", first.name, first.weight.size(1),
         input.dim() == 0 ? 0 : input.size(-1));
  }
  const Tensor x = apply_transform(first.input_site.transform, input);
  std::vector<Tensor> outputs;
  // Readers share one quantizer, but a skipped one has none.
  InputCodes coded;
  Tensor rounded;
  Tensor unrounded;
  for (QuantLinearImpl* reader : readers) {
    const Site& site = reader->layer_.input_site;
    if (x.numel() > 0) reader->note_call();
    Tensor product;
    if (reader->runs_on_codes(x)) {
      if (!coded.codes.defined()) coded = codes_for_gemm(x, *site.quantizer);
      product = reader->product_of_codes(coded.codes, coded.scaling, x.scalar_type());
    } else {
      Tensor& operand = site.quantizer ? rounded : unrounded;
      if (!operand.defined()) operand = site.pass(x);
      product = reader->float_product(operand);
    }
    outputs.push_back(reader->layer_.output_site(product));
  }
  return outputs;
}

bool QuantLinearImpl::runs_on_codes(const Tensor& x) const {
  if (!layer_.input_site.rounds() || !layer_.weight_site.rounds() || needs_plain_ops(x)) return false;
  return x.numel() > 0 && x.device() == weight().device() && (runs_on_integers(x) || runs_on_fp8(x));
}

bool QuantLinearImpl::runs_on_integers(const Tensor& x) const {
  constexpr int64_t kWidestExactSum = (int64_t{1} << 31) / (255 * 128);
  if (x.size(-1) > kWidestExactSum || !layer_.has_integer_operands()) return false;
  const Spec& weights = layer_.weight_site.quantizer->spec();
  if (!layer_.input_site.quantizer->spec().format.ends_with("int8") || !weights.format.starts_with("int") ||
      !weights.is_symmetric()) {
    return false;
  }
  return x.is_cpu() ? has_exact_integer_gemm(layer_.bounds_codes() || weights.format != "int8")
                    : has_gpu_gemm(weight(), at::kChar);
}

bool QuantLinearImpl::runs_on_fp8(const Tensor& x) const {
  const Spec& inputs = layer_.input_site.quantizer->spec();
  const Spec& weights = layer_.weight_site.quantizer->spec();
  const bool by_output = weights.granularity == Granularity::channel && weights.axis == 0;
  return x.is_cuda() && is_static_e4m3(inputs) && is_static_e4m3(weights) &&
         inputs.granularity == Granularity::tensor &&
         (by_output || weights.granularity == Granularity::tensor) &&
         has_gpu_gemm(weight(), at::kFloat8_e4m3fn);
}

Tensor QuantLinearImpl::product_of_codes(const Tensor& codes, const Scaling& input, at::ScalarType dtype) {
  const auto weights = current_codes();
  const Tensor rows = codes.reshape({-1, codes.size(-1)});
  const Tensor bias = layer_.corrected_bias();
  Tensor product;
  if (codes.is_cpu()) {
    const auto pack = [&] { return pack_for_integer_gemm(weights->codes()); };
    product =
        integer_linear(rows, input, cached(Form::packed_for_gemm, at::kChar, pack), weights->scale(), bias);
  } else {
    const auto sum = [&] { return weights->codes().sum(1, /*keepdim=*/false, at::kInt); };
    const Tensor sums = codes.is_floating_point() ? Tensor() : cached(Form::sums_of_codes, at::kInt, sum);
    product = gpu_linear(rows, input, {weights->codes(), weights->scale(), sums}, bias, dtype);
  }
  std::vector<int64_t> shape = codes.sizes().vec();
  shape.back() = weight().size(0);
  return product.view(shape).to(dtype);
}

Tensor QuantLinearImpl::float_product(const Tensor& x) {
  if (const auto& stand_in = layer_.stand_in) {
    const Tensor bias = stand_in->bias.defined() ? stand_in->bias.to(x.scalar_type()) : Tensor();
    return fast_linear(x, stand_in->weight.to(x.scalar_type()), bias);
  }
  const int64_t block = Tap::current() == nullptr && x.numel() > 0 ? layer_.runtime_input_block() : 0;
  const Tensor input = block > 0 ? round_as_runtime(x, block) : x;
  const bool must_convert =
      layer_.weight_site.rounds() || (!layer_.is_transformed() && weight().dtype() != x.dtype());
  if (must_convert && !keeps_float_weight && !needs_plain_ops(x)) return product_in_parts(input);
  const Tensor weight = effective_weight(x.scalar_type());
  const Tensor bias = effective_bias(x.scalar_type());
  return needs_plain_ops(x) ? at::linear(input, weight, bias) : fast_linear(input, weight, bias);
}

Tensor QuantLinearImpl::product_in_parts(const Tensor& x) {
  // A large model's head would not fit in memory as floats. A CPU's parts stay in cache, and a GPU's are few.
  const int64_t elements_in_part = x.is_cpu() ? 1 << 21 : 1 << 26;
  const auto codes = layer_.weight_site.rounds() ? current_codes() : nullptr;
  const int64_t outputs = weight().size(0);
  const int64_t step = std::max<int64_t>(elements_in_part / weight().size(1), 64);
  const auto product_with = [&](const Tensor& part) {
    return fast_linear(x, part.to(x.device(), x.scalar_type()));
  };
  Tensor product;
  if (step >= outputs) {
    product = product_with(codes ? codes->dequantized(x.scalar_type()) : weight());
  } else {
    std::vector<int64_t> shape = x.sizes().vec();
    shape.back() = outputs;
    product = x.new_empty(shape);
    for (int64_t first = 0; first < outputs; first += step) {
      const int64_t end = std::min(first + step, outputs);
      const Tensor part =
          codes ? codes->dequantized_rows(at::arange(first, end, weight().options().dtype(at::kLong)),
                                          x.scalar_type())
                : weight().slice(0, first, end);
      product.slice(-1, first, end).copy_(product_with(part));
    }
  }
  const Tensor bias = effective_bias(x.scalar_type());
  return bias.defined() ? product.add_(moved_to(bias, x.device())) : product;
}

}  // namespace wrapq
