#pragma once

#include "wrapq/core/ops.h"

namespace wrapq {

/// Bool [queries.size(1), keys.size(1)]: which keys each query sees, where the queries are the last keys.
/// It takes tensors and not sizes, so that a trace keeps the lengths dynamic.
Tensor causal_visibility(const Tensor& queries, const Tensor& keys, int64_t window);

/// 0 where `visible`, and elsewhere a value that no score overcomes and no sum overflows.
Tensor additive_mask(const Tensor& visible, const Tensor& like, const Tensor& fill = {});

}  // namespace wrapq
