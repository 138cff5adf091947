#include "steps/channel_records.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <set>

#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// The rows of a summary. Those before `kSum` merge as maxima, and the rest as sums.
enum Row : std::uint8_t { kNegatedLow, kHigh, kSum, kSquares, kNonzero, kCount };

void merge_into(TensorMap& summaries, const std::string& name, const Tensor& part) {
  const auto [entry, is_new] = summaries.try_emplace(name, part.clone());
  if (is_new) return;
  entry->second.slice(0, 0, kSum).clamp_min_(part.slice(0, 0, kSum));
  entry->second.slice(0, kSum).add_(part.slice(0, kSum));
}

class Recorder : public Tap {
 public:
  explicit Recorder(const std::vector<const Site*>& sites) : sites_(sites.begin(), sites.end()) {}

  Tensor visit(const Site& site, const Tensor& x) override {
    if (!sites_.contains(&site) || x.numel() == 0) return x;
    const Tensor real = PaddingScope::strip(x, site.token_axis).to(at::kFloat);
    const Tensor channels = real.movedim(site.channel_axis, 0).reshape({real.size(site.channel_axis), -1});
    const Range range = min_max(channels, Granularity::channel, 0);
    const Tensor sum = channels.sum(1);
    merge_into(summaries, site.name,
               at::stack({-range.low.flatten(), range.high.flatten(), sum,
                          at::linalg_vector_norm(channels, 2, {1}).square(), channels.sign().abs_().sum(1),
                          at::full_like(sum, channels.size(1))})
                   .cpu());
    return x;
  }

  TensorMap summaries;

 private:
  std::set<const Site*> sites_;
};

}  // namespace

void ChannelRecord::divide(const Tensor& factor) {
  for (Tensor* values : {&low, &high, &mean}) *values = *values / factor;
  mean_square = mean_square / factor.square();
}

ChannelRecords record_channels(ModelFit& fit, const std::vector<const Site*>& sites) {
  const DisabledScope unobserved(quantizers(fit.model));
  Recorder recorder(sites);
  for (const Batch& sample : fit.fitted) fit.model.run(copy_of(sample));
  TensorMap total;
  for (const TensorMap& theirs : fit.peers.gather(recorder.summaries)) {
    for (const auto& [name, part] : theirs) merge_into(total, name, part.cpu());
  }
  ChannelRecords records;
  for (const Site* site : sites) {
    if (!total.contains(site->name)) continue;
    const Tensor& rows = total[site->name];
    const Tensor means = rows / rows[kCount];
    records[site] = {-rows[kNegatedLow], rows[kHigh], means[kSum], means[kSquares], means[kNonzero]};
  }
  return records;
}

}  // namespace wrapq
