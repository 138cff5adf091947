#include "wrapq/wrappers/text/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "wrappers/text/parts.h"
#include "wrappers/text/text_ops.h"

namespace wrapq {
namespace {

/// A score this far below another gets no weight, even in float32.
constexpr double kNegligibleScore = 30;

bool is_active(const Site& site) { return site.observes() || site.rounds(); }

/// The causal mask of attention that was handed none.
Tensor own_causal_mask(const Tensor& queries, const Tensor& keys) {
  const Tensor visible = causal_visibility(queries.transpose(1, 2), keys.transpose(1, 2), 0);
  return additive_mask(visible.unsqueeze(0).unsqueeze(0), queries);
}

}  // namespace

QuantAttentionImpl::QuantAttentionImpl(const TextConfig& config, const Weights& weights, int64_t layer)
    : Wrapper("QuantAttention"),
      q_proj(load_linear(weights["q_proj"], config.heads * config.head_dim, config.hidden_size,
                         config.qkv_bias)),
      k_proj(load_linear(weights["k_proj"], config.kv_heads * config.head_dim, config.hidden_size,
                         config.qkv_bias)),
      v_proj(load_linear(weights["v_proj"], config.kv_heads * config.head_dim, config.hidden_size,
                         config.qkv_bias)),
      o_proj(load_linear(weights["o_proj"], config.hidden_size, config.heads * config.head_dim,
                         config.output_bias)),
      layer_(layer),
      kv_heads_(config.kv_heads),
      head_dim_(config.head_dim) {
  register_module("q_proj", q_proj);
  register_module("k_proj", k_proj);
  register_module("v_proj", v_proj);
  register_module("o_proj", o_proj);
  if (config.qk_norm) {
    q_norm = register_module("q_norm", load_norm(weights["q_norm"], head_dim_, config.norm_epsilon));
    k_norm = register_module("k_norm", load_norm(weights["k_norm"], head_dim_, config.norm_epsilon));
  }
  QuantLinearImpl::share_input({q_proj.get(), k_proj.get(), v_proj.get()});
  v_proj->remove_site(v_proj->layer()->output_site);
  register_site("query_quantizer", query);
  register_site("key_quantizer", key);
  register_site("value_quantizer", value);
  register_site("scores_quantizer", scores_);
  register_site("masked_scores_quantizer", masked_scores_);
  register_site("probabilities_quantizer", probabilities_);
}

bool QuantAttentionImpl::needs_explicit_scores() const {
  return Tap::current() != nullptr || is_active(scores_) || is_active(masked_scores_) ||
         is_active(probabilities_);
}

Tensor QuantAttentionImpl::forward(const Tensor& hidden, const RopeTables& rope, const AttentionMask& mask,
                                   KvCache* cache) {
  return o_proj(attend(hidden, rope, mask, cache));
}

Tensor QuantAttentionImpl::attend(const Tensor& hidden, const RopeTables& rope, const AttentionMask& mask,
                                  KvCache* cache) {
  const auto heads = [&](const Tensor& x, QuantRMSNorm norm) {
    const Tensor split = x.unflatten(-1, {x.size(-1) / head_dim_, head_dim_});
    return (norm ? norm(split) : split).transpose(1, 2);
  };
  const auto projected = QuantLinearImpl::project(hidden, {q_proj.get(), k_proj.get(), v_proj.get()});
  const Tensor queries = query(apply_rope(heads(projected[0], q_norm), rope));
  Tensor keys = key(apply_rope(heads(projected[1], k_norm), rope));
  Tensor values = value(heads(projected[2], nullptr));
  if (cache != nullptr) std::tie(keys, values) = cache->update(layer_, keys, values);
  if (cache != nullptr && Tap::current() != nullptr) {
    // Rounding twice changes nothing, and shows a runtime that the whole cache is on the grid.
    keys = key.pass(keys);
    values = value.pass(values);
  }

  AttentionMask seen = mask;
  const bool is_explicit = needs_explicit_scores() || (mask.site != nullptr && mask.site->observes());
  const int64_t length = queries.size(2);
  if (!seen.additive.defined() && (is_explicit || (length > 1 && keys.size(2) != length))) {
    seen.additive = own_causal_mask(queries, keys);
  }
  const Tensor mixed =
      is_explicit
          ? attend_explicitly(queries, keys, values, seen)
          : at::scaled_dot_product_attention(
                queries, keys, values, seen.additive.defined() ? std::optional(seen.additive) : std::nullopt,
                0, !seen.additive.defined() && length > 1, {}, /*enable_gqa=*/true);
  return mixed.transpose(1, 2).flatten(2);
}

Tensor QuantAttentionImpl::attend_explicitly(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                             const AttentionMask& mask) const {
  // Queries are grouped on an axis of their own, over which keys and values broadcast without a copy.
  const auto grouped = [&](const Tensor& x) {
    return x.size(1) == 1 ? x.unsqueeze(1) : x.unflatten(1, {kv_heads_, x.size(1) / kv_heads_});
  };
  const Tensor additive = grouped(mask.additive);
  Tensor scores = grouped(queries).matmul(keys.unsqueeze(2).transpose(-1, -2)) * std::pow(head_dim_, -0.5);
  observe_scores(scores, {additive, mask.site});
  if (!scores_.observes()) scores = scores_(scores);
  scores = scores + additive;
  if (!masked_scores_.observes()) scores = masked_scores_(scores);
  if (probabilities_.observes()) probabilities_.quantizer->cover(scores.new_ones({1}));
  return probabilities_(scores.softmax(-1)).matmul(values.unsqueeze(2)).flatten(1, 2);
}

void QuantAttentionImpl::observe_scores(const Tensor& scores, const AttentionMask& mask) const {
  const bool mask_observes = mask.site != nullptr && mask.site->observes();
  if (!scores_.observes() && !masked_scores_.observes() && !mask_observes) return;
  // Hidden scores set no range, but the ranges leave room to push them below every visible one.
  const Tensor visible = PaddingScope::strip(
      scores.detach().masked_fill(mask.additive < -kNegligibleScore, -INFINITY), scores_.token_axis);
  if (visible.numel() == 0) return;
  const Range range = min_max(visible);
  if (scores_.observes()) scores_.quantizer->observe(visible);
  if (masked_scores_.observes()) {
    masked_scores_.quantizer->observe(visible);
    masked_scores_.quantizer->cover(range.low - kNegligibleScore);
  }
  if (mask_observes) mask.site->quantizer->cover(range.high.maximum(-range.low) * -2 - kNegligibleScore);
}

}  // namespace wrapq
