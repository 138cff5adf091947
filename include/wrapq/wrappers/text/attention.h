#pragma once

#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/rms_norm.h"
#include "wrapq/wrappers/text/causal_mask.h"
#include "wrapq/wrappers/text/rope.h"
#include "wrapq/wrappers/text/weights.h"

namespace wrapq {

/// Causal self-attention with grouped queries, RoPE and optional norms on queries and keys.
class WRAPQ_API QuantAttentionImpl : public Wrapper {
 public:
  QuantAttentionImpl(const TextConfig& config, const Weights& weights, int64_t layer);

  Tensor forward(const Tensor& hidden, const RopeTables& rope, const AttentionMask& mask = {},
                 KvCache* cache = nullptr);
  /// The input of `o_proj`.
  Tensor attend(const Tensor& hidden, const RopeTables& rope, const AttentionMask& mask, KvCache* cache);
  /// Whether the scores must be a tensor of their own, and so need a mask that is one.
  bool needs_explicit_scores() const;

  QuantLinear q_proj;
  QuantLinear k_proj;
  QuantLinear v_proj;
  QuantRMSNorm q_norm{nullptr};
  QuantRMSNorm k_norm{nullptr};
  QuantLinear o_proj;
  Site query{Role::attention, 2};
  Site key{Role::cache, 2};
  Site value{Role::cache, 2};

 private:
  Tensor attend_explicitly(const Tensor& queries, const Tensor& keys, const Tensor& values,
                           const AttentionMask& mask) const;
  void observe_scores(const Tensor& scores, const AttentionMask& mask) const;

  int64_t layer_;
  int64_t kv_heads_;
  int64_t head_dim_;
  Site scores_{Role::other, 3};
  Site masked_scores_{Role::other, 3};
  Site probabilities_{Role::attention, 3};
};
TORCH_MODULE(QuantAttention);

}  // namespace wrapq
