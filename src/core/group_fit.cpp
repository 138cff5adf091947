#include "wrapq/core/group_fit.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "core/devices.h"
#include "core/rows.h"
#include "wrapq/core/error.h"
#include "wrapq/core/gemm.h"

namespace wrapq {
namespace {

constexpr int64_t kExtremeRows = 32;
constexpr int64_t kHeldOutRows = 1024;
constexpr int64_t kProbeRows = 256;
constexpr int64_t kProbeOutputs = 192;

Tensor longest_rows(const Tensor& rows) {
  const Tensor norms = at::linalg_vector_norm(rows, 2, {1});
  return rows.index_select(0, std::get<1>(norms.topk(std::min(kExtremeRows, rows.size(0)))));
}

/// Sums over rows, which merge across shares and processes.
void merge_summary(TensorMap& total, const TensorMap& part) {
  if (total.empty() || part.empty()) {
    if (total.empty()) total = part;
    return;
  }
  total["low"] = total["low"].minimum(part.at("low"));
  total["high"] = total["high"].maximum(part.at("high"));
  total["extremes"] = longest_rows(at::cat({total["extremes"], part.at("extremes")}));
  for (const char* name : {"sum", "squares", "mass", "rows"}) total[name] = total[name] + part.at(name);
}

TensorMap summary_of(const Rows& rows) {
  const Tensor mass = row_weights(rows).square().t();
  const Range range = min_max(rows.input, Granularity::channel, 1);
  return {{"low", range.low.flatten()},
          {"high", range.high.flatten()},
          {"extremes", longest_rows(rows.input)},
          {"sum", mass.mm(rows.input).flatten()},
          {"squares", mass.mm(rows.input * rows.input).flatten()},
          {"mass", mass.sum()},
          {"rows", mass.new_full({}, mass.numel(), at::kLong)}};
}

double energy_of(const Tensor& x) { return at::linalg_vector_norm(x).square().item<double>(); }

double error_ratio(double error, double energy) { return energy > 0 ? error / energy : 0; }

/// The product of `rows` with the layer's curvature. Where that is unknown, every output counts alike.
Tensor curved(const Tensor& rows, const Layer& layer) {
  if (layer.sensitivity.curvature.empty()) return rows;
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const Tensor& block : layer.sensitivity.curvature) {
    parts.push_back(fast_linear(rows.narrow(1, first, block.size(0)), block));
    first += block.size(0);
  }
  return at::cat(parts, 1);
}

double inner_product(const Tensor& a, const Tensor& b) {
  return a.is_same(b) ? energy_of(a) : (a * b).sum().item<double>();
}

const Spec* active_spec(const Site& site) {
  return site.quantizer && site.quantizer->enabled ? &site.quantizer->spec() : nullptr;
}

}  // namespace

Transform Conditioning::transform() const {
  // The division comes first, so that it can be folded into whatever makes the input.
  Transform ops;
  if (factor.defined()) ops.push_back({ChannelOp::Kind::divide, factor});
  if (centre.defined())
    ops.push_back({ChannelOp::Kind::subtract, factor.defined() ? centre / factor : centre});
  if (mix.defined()) ops.push_back({ChannelOp::Kind::mix, mix});
  return ops;
}

GroupFit::GroupFit(Model& model, const Group& group, RowSource fitted, const Rows& held_out, Peers& peers,
                   at::Device device)
    : model_(model),
      preparation_(*model.preparation()),
      group_(group),
      fitted_(std::move(fitted)),
      peers_(peers),
      first_note_(preparation_.notes.size()) {
  std::vector<Tensor> weights;
  std::vector<Tensor> biases;
  for (const Layer* layer : group.layers) {
    weights.push_back(layer->stand_in ? layer->stand_in->weight
                                      : layer->float_weight().detach().to(device).flatten(1));
    const Tensor bias = layer->float_bias();
    biases.push_back(bias.defined() ? bias.detach().to(device)
                                    : weights.back().new_zeros({weights.back().size(0)}));
  }
  weight_ = at::cat(weights);
  bias_ = at::cat(biases);
  held_out_ = gather_rows(held_out, peers, device);
  summarize();
  if (!has_rows()) return;

  held_out_ = select_rows(held_out_, spread_indices(held_out_.input.size(0), kHeldOutRows, device));
  held_out_weights_ = row_weights(held_out_);
  const Tensor probed = spread_indices(held_out_.input.size(0), kProbeRows, device);
  probe_.input = held_out_.input.index_select(0, probed);
  probe_.row_weights = held_out_weights_.index_select(0, probed);
  probe_.weight = weight_.index_select(0, spread_indices(weight_.size(0), kProbeOutputs, device));
  probe_.output = fast_linear(probe_.input, probe_.weight);
  if (held_out_.residual_norm.defined())
    probe_.residual_norm = held_out_.residual_norm.index_select(0, probed);
}

void GroupFit::summarize() {
  TensorMap own;
  fitted_([&](const Rows& rows) { merge_summary(own, summary_of(rows)); });
  TensorMap total;
  for (TensorMap& part : peers_.gather(own)) {
    for (auto& entry : part) entry.second = entry.second.to(weight_.device());
    merge_summary(total, part);
  }
  if (total.empty() || !held_out_.input.defined()) return;
  statistics_.mean = total["sum"] / total["mass"];
  statistics_.mean_square = total["squares"] / total["mass"];
  fitted_rows_ = total["rows"].item<int64_t>();
  statistics_.low = total["low"];
  statistics_.high = total["high"];
  // All samples set the ranges, so a conditioning is judged on a range that covers the held-out rows too.
  extremes_ = at::cat({total["extremes"], longest_rows(held_out_.input)});
}

std::pair<int64_t, int64_t> GroupFit::rows_of(const Layer& layer) const {
  int64_t first = 0;
  for (const Layer* member : group_.layers) {
    if (member == &layer) return {first, first + layer.weight.size(0)};
    first += member->weight.size(0);
  }
  fail("'{}' is not in the group of '{}'.", layer.name, group_.name());
}

void GroupFit::note(StepNote note) { preparation_.add_note(std::move(note), first_note_); }

const Spec* GroupFit::input_spec() const {
  for (const Layer* layer : group_.layers) {
    if (const Spec* spec = active_spec(layer->input_site)) return spec;
  }
  return nullptr;
}

const Spec* GroupFit::weight_spec() const {
  for (const Layer* layer : group_.layers) {
    if (const Spec* spec = active_spec(layer->weight_site)) return spec;
  }
  return nullptr;
}

double GroupFit::error(const Conditioning& candidate, bool round_weights) const {
  const Transform transform = candidate.transform();
  Tensor x = apply_transform(transform, probe_.input);
  if (const Spec* spec = input_spec(); spec != nullptr && spec->granularity != Granularity::tensor) {
    x = round_on_own_range(x, *spec);
  } else if (spec != nullptr) {
    const Tensor bounds = at::stack({statistics_.low, statistics_.high});
    const Range own = min_max(x);
    const Range far = min_max(
        apply_transform(transform, candidate.mix.defined() ? extremes_ : at::cat({extremes_, bounds})));
    x = fake_quantize(x, *spec, scaling_for({own.low.minimum(far.low), own.high.maximum(far.high)}, *spec));
  }
  Tensor weight = absorb_transform(transform, probe_.weight);
  if (round_weights && weight_spec() != nullptr) weight = round_on_own_range(weight, *weight_spec());
  const Tensor offset = candidate.centre.defined() ? probe_.weight.mv(candidate.centre) : Tensor();
  return error_ratio(energy_of(fast_linear(x, weight, offset).sub_(probe_.output).mul_(probe_.row_weights)),
                     energy_of(probe_.output * probe_.row_weights));
}

double GroupFit::added_work(const Conditioning& candidate) const {
  double added = 0;
  if (candidate.factor.defined() && !group_.fold && !group_.divides_freely) added += kOperationsInPass;
  if (candidate.centre.defined() && !group_.centres_freely) added += 2 * kOperationsInPass;
  if (candidate.mix.defined()) added += kOperationsInPass + static_cast<double>(candidate.mix.size(0));
  return added / static_cast<double>(weight_.size(0));
}

double GroupFit::share_of_stream() const {
  if (!probe_.residual_norm.defined()) return 1;
  const Tensor energy = probe_.output.square().mean(1) * weight_.size(0);
  return (energy / probe_.residual_norm.square()).nan_to_num(0).clamp_max(1).mean().item<double>();
}

void GroupFit::settle() {
  settled_ = conditioning.transform();
  if (settled_.empty()) return;
  if (!group_.is_linear()) fail("'{}' is a convolution, whose input cannot be conditioned.", group_.name());
  Transform stored = settled_;
  for (ChannelOp& op : stored) op.values = op.values.cpu();
  const Tensor offset = conditioning.centre.defined() ? weight_.mv(conditioning.centre) : Tensor();
  for (Layer* layer : group_.layers) {
    layer->input_transform.insert(layer->input_transform.end(), stored.begin(), stored.end());
    layer->input_site.transform = stored;
    const auto [first, end] = rows_of(*layer);
    if (offset.defined()) layer->bias_offset = offset.slice(0, first, end).cpu();
  }
  if (offset.defined()) bias_ = bias_ + offset;
  weight_ = absorb_transform(settled_, weight_);
}

Tensor GroupFit::miss(const Rows& rows, const Tensor& conditioned) const {
  if (rows.wanted_output.defined()) return rows.wanted_output - fast_linear(conditioned, weight_, bias_);
  if (rows.float_input.defined())
    return fast_linear(apply_transform(settled_, rows.float_input) - conditioned, weight_);
  return {};
}

const Moments& GroupFit::moments() {
  // A flattened image can be so wide that its Hessian fits in no memory.
  constexpr int64_t kColumnsForEachKeptRow = 8;
  const bool has_few_rows = fitted_rows_ * kColumnsForEachKeptRow <= weight_.size(1);
  return moments_ ? *moments_ : moments_.emplace(has_few_rows ? moments_of_few_rows() : summed_moments());
}

Moments GroupFit::moments_of_few_rows() const {
  std::vector<Rows> shares;
  fitted_([&](const Rows& share) { shares.push_back(share); });
  const Rows rows = gather_rows(join_rows(shares), peers_, weight_.device());
  const Tensor x = apply_transform(settled_, rows.input);
  const Tensor weights = row_weights(rows);
  const double mass = energy_of(weights);
  const Tensor fractions = weights.square() / mass;
  Moments moments{.root = x * fractions.sqrt(),
                  .mean_input = x.t().mv(fractions.flatten()),
                  .mean_miss = bias_.new_zeros(bias_.sizes()),
                  .rows = mass};
  if (const Tensor missed = miss(rows, x); missed.defined()) {
    moments.pull = x.t().mm(missed * fractions);
    moments.mean_miss = missed.t().mv(fractions.flatten());
  }
  return moments;
}

Moments GroupFit::summed_moments() const {
  // The miss is linear in something narrower than itself, or already at hand: its `source`.
  const bool wants_output = held_out_.wanted_output.defined();
  const bool has_miss = wants_output || held_out_.float_input.defined();
  const int64_t width = weight_.size(1);
  const int64_t source_width = !has_miss ? 0 : wants_output ? weight_.size(0) : width;
  Tensor hessian = weight_.new_zeros({width, width});
  Tensor cross = weight_.new_zeros({width, source_width});
  Tensor sum_input = weight_.new_zeros({width});
  Tensor sum_source = weight_.new_zeros({source_width});
  Tensor mass = weight_.new_zeros({1});
  fitted_([&](const Rows& rows) {
    const Tensor weights = row_weights(rows);
    const Tensor x = apply_transform(settled_, rows.input) * weights;
    ProductOperand operand(x);
    operand.add_product(hessian, operand);
    sum_input.addmv_(x.t(), weights.flatten());
    mass += weights.square().sum();
    if (!has_miss) return;
    const Tensor source = wants_output ? (rows.wanted_output - bias_).mul_(weights)
                                       : (apply_transform(settled_, rows.float_input) * weights).sub_(x);
    operand.add_product(cross, ProductOperand(source));
    sum_source.addmv_(source.t(), weights.flatten());
  });
  mass = peers_.sum(mass);
  const auto mean = [&](const Tensor& sum) { return peers_.sum(sum).div_(mass); };
  Moments moments{.products = mean(hessian), .mean_input = mean(sum_input), .rows = mass.item<double>()};
  moments.mean_miss = bias_.new_zeros(bias_.sizes());
  if (has_miss) {
    cross = mean(cross);
    sum_source = mean(sum_source);
    moments.pull =
        wants_output ? cross - fast_linear(moments.products, weight_) : fast_linear(cross, weight_);
    moments.mean_miss = wants_output ? sum_source - weight_.mv(moments.mean_input) : weight_.mv(sum_source);
  }
  return moments;
}

Tensor GroupFit::rounded(Layer& layer) {
  const auto [first, end] = rows_of(layer);
  Tensor values = weight_.slice(0, first, end);
  if (active_spec(layer.weight_site) == nullptr) return values;
  Quantizer& quantizer = *layer.weight_site.quantizer;
  if (!quantizer.has_codes()) {
    layer.observe_weight(values);
    set_rounded(layer, values, scaling_for(quantizer.range(), quantizer.spec()));
  }
  return codes_on(weight_.device(), layer.weight_site.quantizer)->dequantized().flatten(1);
}

void GroupFit::set_rounded(Layer& layer, const Tensor& values, const Scaling& scaling) {
  if (active_spec(layer.weight_site) == nullptr) fail("'{}' keeps its weight in float.", layer.name);
  if (values.dim() != 2 || values.size(0) != layer.weight.size(0) || values.numel() != layer.weight.numel())
    fail("the rounded weight of '{}' has the wrong shape.", layer.name);
  judged_ = {};
  // The observer's ranges are done with, and take twice the memory of the scales. `scaling` may be its own.
  Scaling kept = scaling;
  for (Tensor* part : {&kept.scale, &kept.zero_point}) {
    while (part->dim() > 0 && part->dim() < layer.weight.dim()) *part = part->unsqueeze(-1);
  }
  layer.weight_site.quantizer->reset();
  layer.weight_site.quantizer->set_scaling(std::move(kept));
  layer.round_weight(values.reshape(layer.weight.sizes()));
}

double GroupFit::error(const Layer& layer, const Tensor& values, const Tensor& offset) {
  if (!judge_.input.defined()) {
    judge_.input = apply_transform(settled_, held_out_.input);
    judge_.miss = miss(held_out_, judge_.input);
    judge_.energy = fast_linear(judge_.input, weight_, bias_).mul_(held_out_weights_).square_().sum(0);
  }
  const auto [first, end] = rows_of(layer);
  if (judged_.layer != &layer || !judged_.values.is_same(values) || judged_.version != version_of(values)) {
    Tensor difference = fast_linear(judge_.input, values - weight_.slice(0, first, end));
    if (judge_.miss.defined()) difference.sub_(judge_.miss.slice(1, first, end));
    difference.mul_(held_out_weights_);
    const Tensor bent = curved(difference, layer);
    judged_ = {&layer, version_of(values), values, held_out_weights_.t().mm(bent).flatten(),
               inner_product(difference, bent)};
  }
  double error = judged_.energy;
  if (offset.defined()) {
    const Tensor shift = offset.expand({1, end - first});
    error += 2 * inner_product(shift, judged_.difference_sum) +
             inner_product(shift, curved(shift, layer)) * energy_of(held_out_weights_);
  }
  return error_ratio(std::max(error, 0.0), judge_.energy.slice(0, first, end).sum().item<double>());
}

}  // namespace wrapq
