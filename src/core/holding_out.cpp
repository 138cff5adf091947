#include "core/holding_out.h"

#include <algorithm>

namespace wrapq {
namespace {

constexpr int64_t kSamplesForEachHeldOut = 16;
constexpr int64_t kMostLongSamples = 8;
/// Short samples are held out until they have this many rows, or are a quarter of all.
constexpr int64_t kRowsWanted = 128;

std::vector<Tensor> tensors_with_axes(const Batch& batch) {
  std::vector<Tensor> tensors = batch.args;
  for (const auto& entry : batch.kwargs) tensors.push_back(entry.second);
  std::erase_if(tensors, [](const Tensor& tensor) { return !tensor.defined() || tensor.dim() == 0; });
  return tensors;
}

/// Its tokens, or its vectors of features.
int64_t rows_in(const Batch& sample) {
  int64_t rows = 1;
  for (const Tensor& tensor : tensors_with_axes(sample)) {
    const int64_t width = tensor.is_floating_point() ? std::max<int64_t>(tensor.size(-1), 1) : 1;
    rows = std::max(rows, tensor.numel() / width);
  }
  return rows;
}

}  // namespace

std::vector<bool> choose_held_out(const std::vector<Batch>& samples) {
  const int64_t count = std::ssize(samples);
  std::vector<bool> held_out(count);
  if (count == 0) return held_out;
  std::vector<int64_t> rows(count);
  std::ranges::transform(samples, rows.begin(), rows_in);
  std::vector<int64_t> sorted = rows;
  std::ranges::sort(sorted);
  const int64_t typical = sorted[count / 2];

  // The stub that ends a text would tell nothing, and a giant sample is too much to give up.
  std::vector<int64_t> eligible;
  for (int64_t i = 0; i < count; ++i) {
    if (2 * rows[i] >= typical && rows[i] <= 2 * typical) eligible.push_back(i);
  }
  const int64_t by_count = std::clamp<int64_t>(count / kSamplesForEachHeldOut, 1, kMostLongSamples);
  const int64_t by_rows = std::min((kRowsWanted + typical - 1) / typical, count / kFewestToHoldOneOut);
  const int64_t wanted = std::min(std::max(by_count, by_rows), std::ssize(eligible));
  // Spread through the data, which may be sorted.
  for (int64_t k = 1; k <= wanted; ++k) held_out[eligible[k * std::ssize(eligible) / wanted - 1]] = true;
  return held_out;
}

bool is_empty_batch(const Batch& batch) {
  const std::vector<Tensor> tensors = tensors_with_axes(batch);
  return !tensors.empty() &&
         std::ranges::all_of(tensors, [](const Tensor& tensor) { return tensor.numel() == 0; });
}

}  // namespace wrapq
