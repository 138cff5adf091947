#include "wrapq/wrappers/text/causal_mask.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/ranges.h>

#include "wrappers/text/text_ops.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

/// The highest that a quantized mask's fill may be: exp(-120) is 0 in float32.
constexpr double kCustomaryFill = -120;

/// Bool [batch, 1, length, length] if the positions restart within a row, else undefined.
Tensor same_sequence(const Tensor& positions) {
  const Tensor restarts = positions.diff(1, -1, positions.narrow(-1, 0, 1) - 1) != 1;
  if (!restarts.any().item<bool>()) return {};
  const Tensor sequence = restarts.cumsum(-1);
  return (sequence.unsqueeze(-1) == sequence.unsqueeze(-2)).unsqueeze(1);
}

/// The 2-D mask for the keys in [first, end), or undefined if it hides none.
Tensor key_padding(const Tensor& mask, const Tensor& hidden, int64_t first, int64_t end) {
  if (!mask.defined()) return {};
  if (mask.dim() != 2 || mask.size(0) != hidden.size(0) || mask.size(1) < end) {
    fail("attention_mask must be [{}, {}], for the batch and the past and new tokens, and it is [{}].",
         hidden.size(0), end, fmt::join(mask.sizes(), ", "));
  }
  const Tensor real = (first == 0 && mask.size(1) == end ? mask : mask.slice(1, first, end)).ne(0);
  return Tap::current() == nullptr && real.all().item<bool>() ? Tensor() : real;
}

/// Bool [batch or 1, 1, queries, keys], or undefined where that is plain causal attention and not `needed`.
Tensor visible_keys(const Tensor& hidden, const MaskRequest& request, bool needed) {
  const int64_t length = hidden.size(1);
  const int64_t past = request.cache != nullptr ? request.cache->length(request.layer) : 0;
  const auto span =
      request.cache != nullptr ? request.cache->span(request.layer, length) : KvCache::Span{0, length};
  const int64_t keys = past + length - span.first;
  const Tensor padding = key_padding(request.attention_mask, hidden, span.first, past + length);
  const bool may_be_packed = request.positions.defined() && !request.attention_mask.defined() &&
                             request.cache == nullptr && length > 1 && Tap::current() == nullptr;
  const Tensor packing = may_be_packed ? same_sequence(request.positions) : Tensor();
  const bool is_plain = !padding.defined() && !packing.defined() && span.count == keys &&
                        (request.window == 0 || keys <= request.window) && (keys == length || length == 1);
  if (is_plain && !needed) return {};

  const Tensor sized_keys = padding.defined() ? padding : at::empty({0, keys}, hidden.options());
  Tensor visible = causal_visibility(hidden, sized_keys, request.window).unsqueeze(0).unsqueeze(0);
  if (padding.defined()) visible = visible.logical_and(padding.unsqueeze(1).unsqueeze(1));
  if (packing.defined()) visible = visible.logical_and(packing);
  return span.count > keys ? at::constant_pad_nd(visible, {0, span.count - keys}) : visible;
}

}  // namespace

QuantCausalMaskImpl::QuantCausalMaskImpl() : Wrapper("QuantCausalMask") {
  register_site("output_quantizer", output_);
}

AttentionMask QuantCausalMaskImpl::forward(const Tensor& hidden, const MaskRequest& request) {
  Tensor mask = request.attention_mask;
  if (!mask.defined() || mask.dim() != 4) {
    mask = visible_keys(hidden, request, request.explicit_scores || output_.observes() || output_.rounds());
  }
  if (!mask.defined()) return {{}, &output_};

  Tensor fill;
  if (output_.observes() || output_.rounds()) fill = at::scalar_tensor(kCustomaryFill, hidden.options());
  if (output_.observes()) {
    // A mask holds only its fill and zero. Attention widens the range if its scores need that.
    output_.quantizer->observe(fill);
    output_.quantizer->cover(fill);
    fill = Tensor();
  } else if (output_.rounds() && !output_.quantizer->spec().dynamic) {
    fill = output_.quantize(at::scalar_tensor(-INFINITY, hidden.options()));
  }
  if (mask.scalar_type() == at::kBool) {
    mask = additive_mask(mask, hidden, fill);
  } else {
    mask = (fill.defined() ? mask.maximum(fill) : mask).to(hidden.scalar_type());
  }
  return {output_.observes() ? mask : output_(mask), &output_};
}

Tensor real_tokens(const Tensor& attention_mask, int64_t past, int64_t length) {
  if (!attention_mask.defined()) return {};
  if (attention_mask.dim() == 2) return attention_mask.slice(1, past, past + length).ne(0);
  if (attention_mask.dim() != 4) return {};
  // A real token sees itself.
  const Tensor own = attention_mask.select(1, 0).diagonal(past, 1, 2);
  return own.scalar_type() == at::kBool ? own : own > kCustomaryFill / 2;
}

}  // namespace wrapq
