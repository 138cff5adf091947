#include "wrapq/wrappers/linear.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <torch/nn/modules/linear.h>

#include "wrapq/core/error.h"
#include "wrapq/core/gemm.h"

namespace wrapq {
namespace {

/// oneDNN wants uint8. Signed codes are the same numbers with the zero point moved by half the range.
Scaling unsigned_scaling(const Quantizer& quantizer) {
  const bool is_signed = quantizer.spec().format == "int8";
  return {quantizer.scale(), is_signed ? quantizer.zero_point() + 128 : quantizer.zero_point()};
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
  Tensor codes;
  Tensor rounded;
  Tensor unrounded;
  for (QuantLinearImpl* reader : readers) {
    const Site& site = reader->layer_.input_site;
    Tensor product;
    if (reader->runs_on_integers(x)) {
      if (!codes.defined()) {
        const Scaling scaling = unsigned_scaling(*site.quantizer);
        codes = quantize_tensor(x, "uint8", scaling.scale, scaling.zero_point);
      }
      product = reader->integer_product(codes, x.scalar_type());
    } else {
      Tensor& operand = site.quantizer ? rounded : unrounded;
      if (!operand.defined()) operand = site.pass(x);
      product = reader->float_product(operand);
    }
    outputs.push_back(reader->layer_.output_site(product));
  }
  return outputs;
}

bool QuantLinearImpl::runs_on_integers(const Tensor& x) const {
  constexpr int64_t kWidestExactSum = (int64_t{1} << 31) / (255 * 128);
  if (!layer_.input_site.rounds() || !layer_.weight_site.rounds() || needs_plain_ops(x)) return false;
  if (!x.is_cpu() || x.numel() == 0 || x.size(-1) > kWidestExactSum || !layer_.has_integer_operands())
    return false;
  const Spec& weights = layer_.weight_site.quantizer->spec();
  return layer_.input_site.quantizer->spec().format.ends_with("int8") && weights.format.starts_with("int") &&
         weights.is_symmetric() && has_exact_integer_gemm(layer_.bounds_codes() || weights.format != "int8");
}

Tensor QuantLinearImpl::integer_product(const Tensor& codes, at::ScalarType dtype) {
  refresh_codes();
  const Quantizer& quantizer = *layer_.weight_site.quantizer;
  const Tensor packed =
      cached(Form::packed_for_gemm, at::kChar, [&] { return pack_for_integer_gemm(quantizer.codes()); });
  const Tensor rows = codes.reshape({-1, codes.size(-1)});
  const Tensor product = integer_linear(rows, unsigned_scaling(*layer_.input_site.quantizer), packed,
                                        quantizer.scale(), layer_.corrected_bias());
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
  // A large model's head would not fit in memory as floats, and parts this size stay in cache.
  constexpr int64_t kElementsInPart = 1 << 21;
  const bool rounds = layer_.weight_site.rounds();
  if (rounds) refresh_codes();
  const int64_t outputs = weight().size(0);
  const int64_t step = std::max<int64_t>(kElementsInPart / weight().size(1), 64);
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() = outputs;
  const Tensor product = x.new_empty(shape);
  for (int64_t first = 0; first < outputs; first += step) {
    const int64_t end = std::min(first + step, outputs);
    const Tensor part = rounds ? layer_.weight_site.quantizer->dequantized_rows(
                                     at::arange(first, end, at::kLong), x.scalar_type())
                               : weight().slice(0, first, end);
    product.slice(-1, first, end).copy_(fast_linear(x, part.to(x.device(), x.scalar_type())));
  }
  const Tensor bias = effective_bias(x.scalar_type());
  return bias.defined() ? product.add_(bias.to(x.device())) : product;
}

}  // namespace wrapq
