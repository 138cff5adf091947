#pragma once

#include <mutex>

#include "wrapq/wrappers/text/config.h"
#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// Each is [batch or 1, length, head_dim].
struct RopeTables {
  Tensor cos;
  Tensor sin;
};

/// x * cos + rotate_half(x) * sin, for `x` of [batch, heads, length, head_dim].
WRAPQ_API Tensor apply_rope(const Tensor& x, const RopeTables& tables);

/// Makes and quantizes the RoPE tables that all layers share.
class WRAPQ_API QuantRotaryEmbeddingImpl : public Wrapper {
 public:
  QuantRotaryEmbeddingImpl(const RopeConfig& config, int64_t head_dim);

  /// The tables for `positions`, [batch, length] or multimodal [3 or 4, batch, length], in the type of
  /// `like`.
  RopeTables forward(const Tensor& like, const Tensor& positions);
  /// The tables for the tokens of `hidden`, counted from `first`: slices of tables that grow on demand.
  RopeTables slice(const Tensor& hidden, int64_t first);
  /// Quantizes tables made elsewhere.
  RopeTables quantize(const RopeTables& tables);

 private:
  RopeTables compute(const Tensor& positions) const;

  double amplitude_;
  Tensor frequencies_;
  /// For multimodal positions, the row that each frequency reads.
  Tensor rows_;
  std::mutex growing_;
  RopeTables grown_;
  Site cos_{Role::other};
  Site sin_{Role::other};
};
TORCH_MODULE(QuantRotaryEmbedding);

}  // namespace wrapq
