#include "wrapq/observers/histogram.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include "core/known_range.h"
#include "core/ops/backend.h"
#include "observers/checks.h"
#include "wrapq/core/error.h"

namespace wrapq {

void HistogramObserver::allocate(at::Device device) {
  if (counts_.defined()) return;
  // A tensor made in inference mode could not be added to outside it.
  const c10::InferenceMode ordinary(false);
  counts_ = at::zeros({kHistogramBins}, at::TensorOptions(at::kLong).device(device));
}

void HistogramObserver::observe(const Tensor& x) {
  if (x.numel() == 0) return;
  const bool in_one_pass = ops::counts_with_range(x);
  if (!in_one_pass) extremes_.observe(x);
  allocate(x.device());
  counts_ = counts_.to(x.device());
  if (!in_one_pass) return histogram(x.detach(), counts_);
  extremes_.widen(KnownRange::shared(x, ops::histogram_and_range(x, counts_)));
}

TensorMap HistogramObserver::state() const {
  auto state = extremes_.state();
  if (counts_.defined()) state["counts"] = counts_.clone();
  return state;
}

void HistogramObserver::merge(const TensorMap& state) {
  if (state.empty()) return;
  observers::check_state(state, {"low", "high", "counts"});
  const auto& counts = state.at("counts");
  const auto range = observers::range_in_state(state);
  if (counts.scalar_type() != at::kLong || counts.dim() != 1 || counts.numel() != kHistogramBins ||
      range.low.dim() != 0) {
    fail("merge: a histogram's state has int64 counts of shape [{}], and a 0-d low and high.",
         kHistogramBins);
  }
  extremes_.widen(range);
  allocate(counts.device());
  counts_.add_(counts.to(counts_.device()));
}

void HistogramObserver::reset() {
  counts_.reset();
  extremes_.reset();
}

}  // namespace wrapq
