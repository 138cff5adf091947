#pragma once

#include "wrapq/wrappers/text/kv_cache.h"
#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// Which keys each query sees.
struct AttentionMask {
  /// Added to the scores: [batch or 1, 1, queries, keys]. Undefined where causal attention needs no tensor.
  Tensor additive;
  /// The mask's own site, which attention tells how far down a hidden score must be pushed.
  const Site* site = nullptr;
};

/// What the mask of one layer depends on.
struct MaskRequest {
  /// Undefined; [batch, past + length] with 0 for padding; or a finished 4-D mask, bool or additive.
  Tensor attention_mask;
  /// [batch, length], or undefined. Without a mask or a cache, each restart begins a new sequence.
  Tensor positions;
  const KvCache* cache = nullptr;
  int64_t layer = 0;
  /// How many keys a query sees; 0 for all.
  int64_t window = 0;
  /// Make the tensor even if causal attention needs none.
  bool explicit_scores = false;
};

/// Makes and quantizes the causal mask that all layers share.
class WRAPQ_API QuantCausalMaskImpl : public Wrapper {
 public:
  QuantCausalMaskImpl();

  /// The mask for the tokens of `hidden`, in its type.
  AttentionMask forward(const Tensor& hidden, const MaskRequest& request);

 private:
  Site output_{Role::other};
};
TORCH_MODULE(QuantCausalMask);

/// Bool [batch, length] for the newest `length` tokens under `attention_mask`; undefined if there is none.
WRAPQ_API Tensor real_tokens(const Tensor& attention_mask, int64_t past, int64_t length);

}  // namespace wrapq
