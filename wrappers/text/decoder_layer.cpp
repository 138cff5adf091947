#include "wrapq/wrappers/text/decoder_layer.h"

#include <ATen/TensorOperators.h>

#include "wrappers/text/parts.h"
#include "wrapq/core/error.h"

namespace wrapq {

QuantDecoderLayerImpl::QuantDecoderLayerImpl(const TextConfig& config, const Weights& weights, int64_t index,
                                             bool alone)
    : Wrapper("QuantDecoderLayer"),
      input_layernorm(load_norm(weights["input_layernorm"], config.hidden_size, config.norm_epsilon)),
      self_attn(config, weights["self_attn"], index),
      post_attention_layernorm(
          load_norm(weights["post_attention_layernorm"], config.hidden_size, config.norm_epsilon)),
      mlp(config, weights["mlp"]),
      index_(index),
      window_(config.windows.at(index)),
      rotary_emb_(config.rope, config.head_dim) {
  register_module("self_attn", self_attn);
  register_module("mlp", mlp);
  // The norms' outputs are the projections' inputs, and have their quantizers.
  register_module("input_layernorm", input_layernorm)->remove_site(input_layernorm->output);
  register_module("post_attention_layernorm", post_attention_layernorm)
      ->remove_site(post_attention_layernorm->output);
  if (alone) {
    register_module("rotary_emb", rotary_emb_);
    register_module("causal_mask", causal_mask_);
    register_site("input_quantizer", input_);
  }
  register_site("residual_quantizer", residual_);
  register_site("output_quantizer", output_);
}

Tensor QuantDecoderLayerImpl::forward(const Tensor& hidden, const Tensor& attention_mask,
                                      const Tensor& position_ids, KvCache* cache, const RopeTables& tables) {
  if (hidden.dim() != 3 || hidden.size(2) != input_layernorm->weight().size(0) ||
      !hidden.is_floating_point()) {
    fail("a decoder layer takes float hidden states of [batch, length, {}].",
         input_layernorm->weight().size(0));
  }
  const int64_t past = cache != nullptr ? cache->length(index_) : 0;
  const PaddingScope padding(is_calibrating() ? real_tokens(attention_mask, past, hidden.size(1)) : Tensor());
  const RopeTables rope = tables.cos.defined()     ? rotary_emb_->quantize(tables)
                          : position_ids.defined() ? rotary_emb_(hidden, position_ids)
                                                   : rotary_emb_->slice(hidden, past);
  const AttentionMask mask = causal_mask_(
      hidden, MaskRequest{attention_mask, {}, cache, index_, window_, self_attn->needs_explicit_scores()});
  return decode(input_(hidden), rope, mask, cache);
}

Tensor QuantDecoderLayerImpl::decode(const Tensor& hidden, const RopeTables& rope, const AttentionMask& mask,
                                     KvCache* cache) {
  const Tensor attended =
      add_attention(hidden, self_attn->attend(input_layernorm(hidden), rope, mask, cache));
  return add_mlp(attended, mlp->expand(post_attention_layernorm(attended)));
}

Tensor QuantDecoderLayerImpl::add_attention(const Tensor& hidden, const Tensor& mixed) {
  return residual_(hidden + self_attn->o_proj(mixed));
}

Tensor QuantDecoderLayerImpl::add_mlp(const Tensor& hidden, const Tensor& expanded) {
  return output_(hidden + mlp->down_proj(expanded));
}

}  // namespace wrapq
