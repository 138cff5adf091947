#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "wrapq/core/ops.h"

namespace wrapq {

/// The keys and values of earlier tokens, each [batch, kv_heads, length, head_dim]. This one keeps them all.
class WRAPQ_API KvCache {
 public:
  using Entry = std::pair<Tensor, Tensor>;
  /// The positions that `update` will return. Any beyond the newest token are unused room.
  struct Span {
    int64_t first = 0;
    int64_t count = 0;
  };

  KvCache() = default;
  explicit KvCache(std::vector<Entry> entries) : entries_(std::move(entries)) {}
  virtual ~KvCache() = default;

  /// How many tokens `layer` has seen.
  virtual int64_t length(int64_t layer) const;
  virtual Span span(int64_t layer, int64_t new_tokens) const { return {0, length(layer) + new_tokens}; }
  /// Adds the new tokens' keys and values, and returns those to attend to.
  virtual Entry update(int64_t layer, const Tensor& keys, const Tensor& values);

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

}  // namespace wrapq
