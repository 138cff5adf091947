#include "analysis/tensor_errors.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/rows.h"

namespace wrapq {
namespace {

/// Enough to find a matrix's typical row, so that a large table never becomes floats as a whole.
constexpr int64_t kJudgedWeightRows = 1024;

using RowErrors = std::map<const Quantizer*, std::vector<Tensor>>;

/// The size of each row's error, relative to the row's. NaN for a row of zeros.
Tensor relative_row_errors(const Tensor& exact, const Tensor& rounded) {
  const Tensor sizes = at::linalg_vector_norm(exact, 2, {-1});
  return (at::linalg_vector_norm(rounded - exact, 2, {-1}) / sizes.masked_fill(sizes == 0, NAN))
      .flatten()
      .cpu();
}

/// Rounds what passes each site, measures that, and lets the float tensor flow on.
class RoundingProbe : public Tap {
 public:
  RoundingProbe(std::set<const Site*> sites, Tensor real, RowErrors& errors)
      : sites_(std::move(sites)), real_(std::move(real)), errors_(errors) {}

  Tensor visit(const Site& site, const Tensor& x) override {
    if (!sites_.contains(&site) || x.dim() == 0 || x.numel() == 0) return x;
    const Quantizer& quantizer = *site.quantizer;
    const PaddingScope padding(real_);
    Tensor exact = PaddingScope::strip(x, site.token_axis).to(at::kFloat);
    if (exact.numel() == 0) return x;
    // A mask's values stand for minus infinity, so saturating them loses nothing.
    exact = exact.masked_fill(exact < (x.scalar_type() == at::kHalf ? -3e4 : -1e30), 0);
    if (site.clip) exact = exact.clamp(site.clip->first, site.clip->second);
    const Tensor rounded = quantizer.round(exact);
    const int64_t row_axis = site.is_constant() ? 0 : std::max(site.channel_axis, -exact.dim());
    errors_[&quantizer].push_back(relative_row_errors(exact.flatten(row_axis), rounded.flatten(row_axis)));
    return x;
  }

 private:
  std::set<const Site*> sites_;
  Tensor real_;
  RowErrors& errors_;
};

Tensor weight_row_errors(const Layer& layer) {
  const Quantizer& quantizer = *layer.weight_site.quantizer;
  const Tensor rows = spread_indices(layer.weight.size(0), kJudgedWeightRows, at::kCPU);
  const Tensor weight = layer.is_transformed() ? layer.float_weight() : layer.weight;
  const Tensor exact = weight.index_select(0, rows.to(weight.device())).to(at::kCPU, at::kFloat);
  const Tensor rounded = weight.dim() == 2 ? quantizer.dequantized_rows(rows, at::kFloat)
                                           : quantizer.dequantized().index_select(0, rows);
  return relative_row_errors(exact.flatten(1), rounded.flatten(1));
}

}  // namespace

std::vector<Verdict::TensorError> tensor_errors(Model& model, const std::function<void()>& run,
                                                const Tensor& real) {
  RowErrors errors;
  std::set<const Site*> probed;
  for (const Site* site : model.sites()) {
    if (site->rounds()) probed.insert(site);
  }
  for (const Layer* layer : model.layers()) {
    const Quantizer* quantizer = layer->weight_site.quantizer.get();
    if (probed.erase(&layer->weight_site) > 0 && !errors.contains(quantizer))
      errors[quantizer] = {weight_row_errors(*layer)};
  }
  const auto all = quantizers(model);
  if (!probed.empty()) {
    const DisabledScope in_float(all);
    const RoundingProbe probe(probed, real, errors);
    run();
  }

  std::vector<Verdict::TensorError> result;
  for (const auto& quantizer : all) {
    const auto found = errors.find(quantizer.get());
    if (found == errors.end()) continue;
    const auto typical = at::cat(found->second).nanmedian().item<double>();
    if (typical > 0)
      result.push_back({quantizer->name(), quantizer->spec().format, 20 * std::log10(1 / typical)});
  }
  std::ranges::stable_sort(result, {}, &Verdict::TensorError::sqnr_db);
  return result;
}

}  // namespace wrapq
