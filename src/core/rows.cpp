#include "core/rows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "wrapq/core/gemm.h"

namespace wrapq {

Rows join_rows(const std::vector<Rows>& parts) {
  Rows joined;
  for (const auto& [name, field] : kRowFields) {
    std::vector<Tensor> tensors;
    for (const Rows& part : parts) {
      if ((part.*field).defined()) tensors.push_back(part.*field);
    }
    if (!tensors.empty()) joined.*field = tensors.size() == 1 ? tensors.front() : at::cat(tensors);
  }
  return joined;
}

Rows select_rows(const Rows& rows, const Tensor& indices) {
  Rows selected;
  for (const auto& [name, field] : kRowFields) {
    if ((rows.*field).defined() && indices.numel() > 0) selected.*field = (rows.*field).index_select(0, indices);
  }
  return selected;
}

Tensor spread_indices(int64_t size, int64_t count, at::Device device) {
  const int64_t taken = std::min(size, count);
  return (at::arange(taken, at::TensorOptions(device).dtype(at::kLong)) * size).div(std::max<int64_t>(taken, 1), "floor");
}

Rows gather_rows(const Rows& own, Peers& peers, at::Device device) {
  TensorMap named;
  for (const auto& [name, field] : kRowFields) {
    if ((own.*field).defined()) named[name] = own.*field;
  }
  std::vector<Rows> parts;
  for (const TensorMap& theirs : peers.gather(named)) {
    Rows& part = parts.emplace_back();
    for (const auto& [name, field] : kRowFields) {
      if (theirs.contains(name)) part.*field = theirs.at(name).to(device);
    }
  }
  return join_rows(parts);
}

Tensor row_weights(const Rows& rows) {
  const auto capped = [](const Tensor& norms, double most) {
    const Tensor typical = norms.masked_fill(norms == 0, NAN).nanmedian();
    return (typical * most / norms).nan_to_num(1).clamp_max(1);
  };
  const Tensor weights = capped(at::linalg_vector_norm(rows.input, 2, {1}), knob("CAPX", 4));
  return (rows.residual_norm.defined() ? weights.minimum(capped(rows.residual_norm, knob("CAPH", 1.5))) : weights).unsqueeze(1);
}

void add_product(Tensor& sum, const Tensor& a, const Tensor& b) {
  const Tensor left = a.t().contiguous();
  sum.add_(fast_linear(left, a.is_same(b) ? left : b.t()));
}

}  // namespace wrapq
