#include "analysis/study/probes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/rand.h>

#include <map>
#include <set>

#include "core/rows.h"
#include "wrapq/analysis/verdict.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

constexpr int64_t kBins = 32;
constexpr int64_t kRowsOfWeight = 256;

int64_t spoilt_outputs(const Metric::Outputs& expected, const Metric::Outputs& actual) {
  int64_t count = 0;
  for (size_t i = 0; i < expected.size(); ++i)
    count += expected[i].isfinite().logical_and(actual.at(i).isfinite().logical_not()).sum().item<int64_t>();
  return count;
}

/// The sample with `make(x, low, high)` for each float tensor. Those bounds are what the sample holds, since
/// the preprocessing is not known. Token ids change only with `with_ids`.
std::optional<Batch> remade(Batch sample, bool with_ids,
                            const std::function<Tensor(const Tensor&, double, double)>& make) {
  bool is_changed = false;
  const auto remake = [&](Tensor& x, bool holds_ids) {
    if (!x.defined() || x.dim() < 2 || x.numel() == 0 || !(x.is_floating_point() || (with_ids && holds_ids)))
      return;
    x = make(x, x.min().item<double>(), x.max().item<double>()).to(x.options());
    is_changed = true;
  };
  for (Tensor& x : sample.args) remake(x, &x == sample.args.data());
  for (auto& [name, x] : sample.kwargs) {
    if (!name.ends_with("mask")) remake(x, name == "input_ids");
  }
  return is_changed ? std::optional(sample) : std::nullopt;
}

void fill_record(Study::TensorRecord& record, const Tensor& x) {
  const Tensor values = x.detach().to(at::kCPU, at::kFloat);
  const Range range = min_max(values);
  record.low = range.low.item<double>();
  record.high = range.high.item<double>();
  if (!(record.low < record.high) || !std::isfinite(record.high - record.low)) return;
  const Tensor counts =
      values.clamp(record.low, record.high).histc(kBins, record.low, record.high).to(at::kLong);
  record.histogram.assign(counts.const_data_ptr<int64_t>(), counts.const_data_ptr<int64_t>() + kBins);
}

class Recording : public Tap {
 public:
  Tensor visit(const Site& site, const Tensor& x) override {
    const auto found = records.find(site.name);
    if (found != records.end() && !site.is_constant() && x.numel() > 0) fill_record(*found->second, x);
    return x;
  }

  std::map<std::string, Study::TensorRecord*> records;
};

class HalfRounding : public Tap {
 public:
  Tensor visit(const Site& /*site*/, const Tensor& x) override {
    // A mask's lowest float would become minus infinity, where float16 has a lowest of its own.
    return x.clamp_min(-65504).to(at::kHalf).to(x.scalar_type());
  }
};

}  // namespace

std::vector<Study::Probe> probe(Model& model, const Judge& judge) {
  std::vector<Study::Probe> probes{{"the data"}};
  for (size_t i = 0; i < judge.samples().size(); ++i)
    probes.front().non_finite += spoilt_outputs(judge.expected(i), model.run(copy_of(judge.samples()[i])));
  const auto add = [&](const char* name, const std::optional<Batch>& input) {
    if (input)
      probes.push_back(
          {name, spoilt_outputs(model.run_unrounded(copy_of(*input)), model.run(copy_of(*input)))});
  };
  const Batch& first = judge.samples().front();
  const at::Generator generator = at::detail::createCPUGenerator(0);
  add("noise", remade(first, true, [&](const Tensor& x, double low, double high) {
        return at::rand(x.sizes(), generator, at::kDouble) * (high - low) + low;
      }));
  add("all white",
      remade(first, false, [](const Tensor& x, double, double high) { return at::full_like(x, high); }));
  add("all black",
      remade(first, false, [](const Tensor& x, double low, double) { return at::full_like(x, low); }));
  return probes;
}

std::vector<Study::TensorRecord> record_tensors(Model& model, const Batch& sample,
                                                const std::vector<Part>& parts) {
  std::map<std::string, double> errors;
  const std::vector<Batch> data{sample};
  const Verdict found = verdict(model, batch_source(data));
  for (const auto& tensor : found.tensors) errors[tensor.name] = tensor.sqnr_db;
  std::map<const Quantizer*, std::string> owners;
  for (const Part& part : parts) {
    for (const auto& quantizer : part.quantizers) owners.try_emplace(quantizer.get(), part.name);
  }
  std::vector<Study::TensorRecord> records;
  const Part whole = whole_of(model, "");
  for (const auto& quantizer : whole.quantizers) {
    const auto error = errors.find(quantizer->name());
    records.push_back({quantizer->name(), owners[quantizer.get()], quantizer->spec().format,
                       error == errors.end() ? INFINITY : error->second});
  }
  const DisabledScope in_float(quantizers(model));
  Recording recording;
  for (auto& record : records) recording.records[record.name] = &record;
  for (const Layer* layer : model.layers()) {
    if (!recording.records.contains(layer->weight_site.name)) continue;
    const Tensor weight = layer->is_transformed() ? layer->float_weight() : layer->weight;
    fill_record(*recording.records[layer->weight_site.name],
                weight.index_select(0, spread_indices(weight.size(0), kRowsOfWeight, weight.device())));
  }
  model.observe(copy_of(model.shortened(sample)));
  return records;
}

Metric::Outputs run_in_float16(Model& model, const Batch& sample) {
  const DisabledScope in_float(quantizers(model));
  const HalfRounding rounding;
  return model.run(copy_of(sample));
}

}  // namespace wrapq
