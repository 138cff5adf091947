#pragma once

#include "wrapq/wrappers/text/attention.h"
#include "wrapq/wrappers/text/mlp.h"

namespace wrapq {

/// Attention and an MLP, each behind a norm and added to the residual stream.
class WRAPQ_API QuantDecoderLayerImpl : public Wrapper {
 public:
  /// A layer that is `alone` makes its own mask and RoPE tables; in a model it is handed them.
  QuantDecoderLayerImpl(const TextConfig& config, const Weights& weights, int64_t index, bool alone = true);

  /// Runs the layer on [batch, length, hidden_size]. The mask is as in `MaskRequest`.
  Tensor forward(const Tensor& hidden, const Tensor& attention_mask = {}, const Tensor& position_ids = {},
                 KvCache* cache = nullptr, const RopeTables& tables = {});
  /// The same on a mask and tables that are already quantized.
  Tensor decode(const Tensor& hidden, const RopeTables& rope, const AttentionMask& mask, KvCache* cache);
  /// The residual stream after each half, given the input of that half's last projection.
  Tensor add_attention(const Tensor& hidden, const Tensor& mixed);
  Tensor add_mlp(const Tensor& hidden, const Tensor& expanded);

  QuantRMSNorm input_layernorm;
  QuantAttention self_attn;
  QuantRMSNorm post_attention_layernorm;
  QuantMlp mlp;

 private:
  int64_t index_;
  int64_t window_;
  QuantRotaryEmbedding rotary_emb_;
  QuantCausalMask causal_mask_;
  Site input_{Role::other};
  Site residual_{Role::other};
  Site output_{Role::other};
};
TORCH_MODULE(QuantDecoderLayer);

}  // namespace wrapq
