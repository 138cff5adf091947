#include "wrapq/analysis/metrics.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cosine_similarity.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

#include "analysis/study/detection.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

using Outputs = Metric::Outputs;

Tensor argument(const Batch& sample, const char* name) {
  const auto found = sample.kwargs.find(name);
  return found == sample.kwargs.end() ? Tensor() : found->second;
}

/// The first output that is no scalar, as a loss is.
const Tensor& main_output(const Outputs& outputs) {
  if (outputs.empty()) fail("the model gives no float output to measure.");
  for (const Tensor& output : outputs) {
    if (output.dim() > 0) return output;
  }
  return outputs.front();
}

/// The vectors along the main output's last axis, without those of padding.
Tensor rows_of(const Outputs& outputs, const Batch& sample) {
  const Tensor& output = main_output(outputs);
  const Tensor mask = argument(sample, "attention_mask");
  const bool is_padded = mask.defined() && mask.dim() == 2 && output.dim() == 3 &&
                         output.sizes().slice(0, 2) == mask.sizes() && !mask.all().item<bool>();
  const Tensor rows = output.reshape({-1, output.dim() > 0 ? output.size(-1) : 1}).to(at::kFloat);
  return is_padded ? rows.index_select(0, mask.flatten().nonzero().flatten().to(rows.device())) : rows;
}

/// The same for both sides, with zeros where both hold the same infinity, as masked logits do.
std::pair<Tensor, Tensor> finite_rows(const Outputs& expected, const Outputs& actual, const Batch& sample) {
  const Tensor a = rows_of(expected, sample);
  const Tensor b = rows_of(actual, sample);
  if (std::isfinite(a.sum().item<float>())) return {a, b};
  const Tensor agreed = a.isinf().logical_and(a == b);
  return {a.masked_fill(agreed, 0), b.masked_fill(agreed, 0)};
}

/// Outputs that hold NaN are as bad as can be, and must not pass for a sample without a say.
double or_worst(const Tensor& score, double worst) {
  const auto value = score.item<double>();
  return std::isnan(value) ? worst : value;
}

double noise_share(const Outputs& expected, const Outputs& actual, const Batch& sample) {
  const auto [a, b] = finite_rows(expected, actual, sample);
  const auto signal = at::linalg_vector_norm(a).item<double>();
  return signal > 0 ? or_worst((at::linalg_vector_norm(b - a) / signal).square(), INFINITY) : NAN;
}

double cosine(const Outputs& expected, const Outputs& actual, const Batch& sample) {
  const auto [a, b] = finite_rows(expected, actual, sample);
  return a.size(1) > 1 ? or_worst(at::cosine_similarity(a, b, 1).mean(), 0)
                       : or_worst(at::cosine_similarity(a, b, 0).mean(), 0);
}

double agreement(const Outputs& expected, const Outputs& actual, const Batch& sample) {
  return rows_of(expected, sample)
      .argmax(1)
      .eq(rows_of(actual, sample).argmax(1))
      .to(at::kFloat)
      .mean()
      .item<double>();
}

double divergence(const Outputs& expected, const Outputs& actual, const Batch& sample) {
  const Tensor wanted = rows_of(expected, sample).log_softmax(1);
  const Tensor gaps = (wanted - rows_of(actual, sample).log_softmax(1)).masked_fill_(wanted.isneginf(), 0);
  return or_worst(gaps.mul_(wanted.exp()).sum(1).mean(), INFINITY);
}

Tensor token_ids(const Outputs& outputs, const Batch& sample) {
  Tensor ids = argument(sample, "input_ids");
  if (!ids.defined() && !sample.args.empty()) ids = sample.args.front();
  const Tensor& logits = main_output(outputs);
  const bool fits = ids.defined() && !ids.is_floating_point() && ids.dim() == 2 && logits.dim() == 3 &&
                    logits.sizes().slice(0, 2) == ids.sizes() && ids.numel() > 0 &&
                    ids.max().item<int64_t>() < logits.size(2);
  return fits ? ids.to(logits.device(), at::kLong) : Tensor();
}

double next_token_loss(const Outputs& /*expected*/, const Outputs& actual, const Batch& sample) {
  const Tensor ids = token_ids(actual, sample);
  if (!ids.defined()) fail("perplexity needs input_ids, and logits of [batch, length, vocabulary].");
  const Tensor logits = main_output(actual).slice(1, 0, -1).to(at::kFloat);
  Tensor losses = logits.logsumexp(2) - logits.gather(2, ids.slice(1, 1).unsqueeze(2)).squeeze(2);
  if (const Tensor mask = argument(sample, "attention_mask"); mask.defined() && mask.sizes() == ids.sizes())
    losses = losses.masked_select(mask.slice(1, 1).logical_and(mask.slice(1, 0, -1)).to(losses.device()));
  return losses.numel() == 0 ? NAN : or_worst(losses.mean(), INFINITY);
}

const std::vector<Metric>& built_in_metrics() {
  static const std::vector<Metric> all{
      {"sqnr", noise_share, false, 0.01, [](double share) { return -10 * std::log10(std::max(share, 0.0)); }},
      {"cosine", cosine},
      {"top1", agreement},
      {"perplexity", next_token_loss, false, 0.01, [](double loss) { return std::exp(loss); }},
      {"kl", divergence, false, 0.01},
      {"precision", [](const Outputs& expected, const Outputs& actual,
                       const Batch&) { return share_of_boxes_found(actual, expected); }},
      {"recall", [](const Outputs& expected, const Outputs& actual, const Batch&) {
         return share_of_boxes_found(expected, actual);
       }}};
  return all;
}

}  // namespace

Metric metric_named(const std::string& name) {
  std::vector<std::string> names;
  for (const Metric& metric : built_in_metrics()) {
    if (metric.name == name) return metric;
    names.push_back(metric.name);
  }
  fail("there is no metric '{}'. The nearest are {}.", name, nearest_names(name, names));
}

std::vector<Metric> usual_metrics(const Outputs& outputs, const Batch& sample) {
  // A detector that is sure of nothing, such as an untrained one, has no boxes to lose.
  if (has_detections(outputs) && !std::isnan(share_of_boxes_found(outputs, outputs)))
    return {metric_named("recall"), metric_named("precision"), metric_named("cosine")};
  // The divergence follows the rise in perplexity, with far less noise.
  if (token_ids(outputs, sample).defined())
    return {metric_named("kl"), metric_named("perplexity"), metric_named("top1")};
  if (main_output(outputs).dim() == 2) return {metric_named("cosine"), metric_named("top1")};
  return {metric_named("cosine")};
}

}  // namespace wrapq
