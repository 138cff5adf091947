#include "core/samples.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "core/rows.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// Enough rows for a product to run at full speed, and few enough to stay in cache.
constexpr int64_t kRowsInShare = 1024;
constexpr int64_t kHeldOutRowsOfSample = 512;
constexpr int64_t kFewestRowsOfSample = 32;
constexpr int64_t kHeldOutRowPeriod = 8;

}  // namespace

Samples::Samples(Model& model, const std::vector<Batch>& fitted, size_t written,
                 const std::vector<Batch>& held_out, bool by_rows, bool two_streams, const StepLimits& limits,
                 at::Device device)
    : quantizers_(model.is_sequential() ? quantizers(model) : decltype(quantizers_)()),
      sequential_(model.is_sequential()),
      by_rows_(by_rows),
      two_streams_(two_streams),
      kept_bytes_(limits.bytes),
      device_(device) {
  const DisabledScope unobserved(quantizers_);
  for (const auto* batches : {&fitted, &held_out}) {
    for (const Batch& batch : *batches) {
      samples_.push_back({model.open(batch, device), two_streams ? model.open(batch, device) : nullptr,
                          batches == &held_out});
    }
  }
  for (size_t i = fitted.size() - written; i < fitted.size(); ++i) samples_[i].is_written = true;
  for (const Sample& sample : samples_) {
    sample.stream->most_rows = std::max(limits.rows / std::ssize(samples_), kFewestRowsOfSample);
    sample.stream->most_patches = std::max(limits.patches / std::ssize(samples_), kFewestRowsOfSample);
  }
}

void Samples::enter(size_t index, const Group& group) {
  index_ = index;
  group_ = &group;
  splits_rows_ = by_rows_;
  if (!sequential_) return;
  stand_ins_.enter(group, device_);
  if (two_streams_ && group.writes_residual) {
    // The float stream goes ahead, to show the group where the rounded one should arrive.
    const DisabledScope unobserved(quantizers_);
    stand_ins_.choose(false);
    for (const Sample& sample : samples_) sample.float_stream->advance(index);
  }
  stand_ins_.choose(true);
}

Rows Samples::rows(Sample& sample, bool held_out) {
  const DisabledScope unobserved(quantizers_);
  const int64_t budget = kept_bytes_ / std::ssize(samples_);
  Rows result{sample.stream->input(index_, budget)};
  if (!result.input.defined()) return result;
  if (!std::isfinite(result.input.sum().item<float>())) {
    fail(
        "calibrate: the data gives NaN or infinity at '{}', and steps need finite values. Drop that data, or "
        "load the model in float32.",
        group_->layers.front()->input_site.name);
  }
  if (group_->writes_residual) {
    const Tensor residual = (two_streams_ ? sample.float_stream : sample.stream)->residual();
    result.residual_norm = at::linalg_vector_norm(residual, 2, {1});
    if (two_streams_) result.wanted_output = residual - sample.stream->residual();
  } else if (two_streams_) {
    result.float_input = sample.float_stream->input(index_, 0);
  }
  for (const Layer* layer : group_->layers) {
    if (layer->sensitivity.row_costs.empty()) continue;
    const Tensor cost = layer->sensitivity.row_costs.at(&sample - samples_.data());
    result.cost = result.cost.defined() ? result.cost + cost : cost;
  }
  const int64_t count = result.input.size(0);
  if (!splits_rows_ || sample.is_written || count == 1) return result;
  const Tensor marked =
      (count - 1 - at::arange(count, result.input.options().dtype(at::kLong))) % kHeldOutRowPeriod == 0;
  return select_rows(result, (marked == held_out).nonzero().flatten());
}

RowSource Samples::fitted() {
  return [this](const std::function<void(const Rows&)>& use) {
    std::vector<Rows> share;
    int64_t count = 0;
    for (Sample& sample : samples_) {
      if (Rows part = sample.is_held_out && !splits_rows_ ? Rows{} : rows(sample, false);
          part.input.defined()) {
        count += part.input.size(0);
        share.push_back(std::move(part));
      }
      if (count < kRowsInShare && (count == 0 || &sample != &samples_.back())) continue;
      const Rows joined = join_rows(std::exchange(share, {}));
      for (int64_t first = 0; first < count; first += kMostRowsInShare)
        use(slice_rows(joined, first, first + kMostRowsInShare));
      count = 0;
    }
  };
}

bool Samples::all_miss_group(bool held_out) {
  bool has_any = false;
  for (Sample& sample : samples_) {
    if (sample.is_held_out != held_out) continue;
    if (rows(sample, held_out).input.defined()) return false;
    has_any = true;
  }
  return has_any;
}

Rows Samples::held_out() {
  // Only some samples reach a routed layer, such as an expert.
  if (!sequential_ && !by_rows_) splits_rows_ = all_miss_group(true) || all_miss_group(false);
  std::vector<Rows> parts;
  for (Sample& sample : samples_) {
    const Rows part =
        (splits_rows_ && !sample.is_written) || sample.is_held_out ? rows(sample, true) : Rows{};
    if (!part.input.defined()) continue;
    parts.push_back(
        select_rows(part, spread_indices(part.input.size(0), kHeldOutRowsOfSample, part.input.device())));
  }
  return join_rows(parts);
}

void Samples::leave(const Tensor& weight, bool observes) {
  std::vector<const Site*> watching;
  auto others = quantizers_;
  for (const Layer* layer : group_->layers) {
    const Site& site = layer->input_site;
    if (observes && site.observes() && std::erase(others, site.quantizer) > 0) watching.push_back(&site);
  }
  const DisabledScope unobserved(others);
  if (sequential_) stand_ins_.update(weight, two_streams_);
  stand_ins_.choose(false);
  for (const Sample& sample : samples_) {
    if (two_streams_ && !group_->writes_residual) sample.float_stream->advance(index_);
  }
  stand_ins_.choose(true);
  // Only a writer runs, and so passes its input's site, as the stream advances.
  if (group_->writes_residual) watching.clear();
  for (const Sample& sample : samples_) {
    for (const Site* site : watching) (*site)(sample.stream->input(index_, 0).unsqueeze(0));
    sample.stream->advance(index_);
  }
}

}  // namespace wrapq
