#include "wrapq/wrappers/text/kv_cache.h"

#include <ATen/ops/cat.h>

namespace wrapq {

int64_t KvCache::length(int64_t layer) const {
  return layer < std::ssize(entries_) && entries_[layer].first.defined() ? entries_[layer].first.size(2) : 0;
}

KvCache::Entry KvCache::update(int64_t layer, const Tensor& keys, const Tensor& values) {
  if (layer >= std::ssize(entries_)) entries_.resize(layer + 1);
  Entry& entry = entries_[layer];
  entry = entry.first.defined() ? Entry{at::cat({entry.first, keys}, 2), at::cat({entry.second, values}, 2)}
                                : Entry{keys, values};
  return entry;
}

}  // namespace wrapq
