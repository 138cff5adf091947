// GPTQ (Frantar et al., 2023), in the form that needs one factorization (LDLQ, Chee et al., 2023). It
// minimizes
//   |X Q' - Y|^2 + (Q - W) damping (Q - W)'
// over rounded weights Q, where X comes from the model as rounded so far and Y from the float model.
#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/linspace.h>

#include <set>

#include "core/block_specs.h"
#include "core/ops/launch.h"
#include "steps/choice.h"
#include "steps/factorization.h"
#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

constexpr int64_t kUngroupedBlock = 64;
/// There a block costs its launches.
constexpr int64_t kUngroupedGpuBlock = 128;
constexpr int64_t kScalesTried = 24;
/// E4M3 has about five numbers in the range that is searched.
constexpr int64_t kFp8ScalesTried = 8;

/// The scales to try on a block, [candidates, out]. They map its largest value to about the end of the
/// format. Under `fp8_scale` they are E4M3 numbers times `tensor_scale`.
Tensor candidate_scales(const Tensor& block, const Spec& spec, const Target& target,
                        const Tensor& tensor_scale) {
  const Format format = Format::named(spec.format);
  const Range range = min_max(block, Granularity::channel, 1);
  const Tensor peak = range.high.maximum(-range.low);

  const Tensor shrink = at::linspace(1.1, format.bits <= 4 ? 0.7 : 0.95,
                                     spec.fp8_scale ? kFp8ScalesTried : kScalesTried, peak.options())
                            .unsqueeze(1);
  Tensor scales =
      peak.masked_fill(peak == 0, 1).clamp_min(1e-30) * shrink / std::max(format.highest(), -format.lowest());
  // Integers reach one step further below zero than above. A negative scale gives that step to a positive
  // peak.
  if (format.is_integer() && target.negative_scales)
    scales = scales * (range.high > -range.low).to(at::kFloat).mul_(-2).add_(1);
  return spec.fp8_scale ? nearest_fp8_scales(scales / tensor_scale) * tensor_scale
                        : storable_group_scale(scales);
}

/// Rounds one block, [columns, out], trying each row of `scales`. Returns the values and the scales it chose.
std::pair<Tensor, Tensor> sweep_block(const Tensor& start, const Tensor& wanted, const Tensor& feedback,
                                      const Tensor& costs, const Scaling& scaling, const Spec& spec) {
  const std::array inputs{start.contiguous(),         wanted.contiguous(),
                          feedback.contiguous(),      costs.contiguous(),
                          scaling.scale.contiguous(), scaling.zero_point.to(at::kFloat).contiguous()};
  const Tensor values = start.new_empty(start.sizes());
  const Tensor chosen = start.new_empty({start.size(1)});
  ops::launch_sweep({.format = Format::named(spec.format),
                     .columns = start.size(0),
                     .outputs = start.size(1),
                     .candidates = scaling.scale.size(0),
                     .start = inputs[0].const_data_ptr<float>(),
                     .wanted = inputs[1].const_data_ptr<float>(),
                     .feedback = inputs[2].const_data_ptr<float>(),
                     .costs = inputs[3].const_data_ptr<float>(),
                     .scales = inputs[4].const_data_ptr<float>(),
                     .zero_points = inputs[5].const_data_ptr<float>(),
                     .values = values.mutable_data_ptr<float>(),
                     .chosen = chosen.mutable_data_ptr<float>()},
                    start.device());
  return {values, chosen};
}

/// `wanted` is [in, out], in the order of rounding. Returns [out, in] values, and updates searched scales.
Tensor solve(const Tensor& wanted, const Factorization& factors, const Layer& layer,
             const Tensor& tensor_scale, Scaling& scaling) {
  const Spec& spec = layer.weight_site.quantizer->spec();
  const bool is_grouped = spec.granularity == Granularity::group;
  const bool searches = is_grouped && spec.is_symmetric() && !spec.format.starts_with("uint") &&
                        !spec.power_of_two && !is_block_format(spec);
  const int64_t size = is_grouped ? spec.group_size : wanted.is_cpu() ? kUngroupedBlock : kUngroupedGpuBlock;
  const int64_t outputs = wanted.size(1);
  const Tensor order = factors.order.cpu();
  const Tensor values = wanted.new_empty(wanted.sizes());
  CarriedErrors errors(factors, outputs);
  for (int64_t first = 0; first < wanted.size(0); first += size) {
    InterruptionScope::poll();
    const int64_t end = std::min(first + size, wanted.size(0));
    const Tensor own = wanted.slice(0, first, end);
    const Tensor start = errors.added_to(own);
    const int64_t group = is_grouped ? order[first].item<int64_t>() / size : 0;
    const auto of_block = [&](const Tensor& all) {
      return (all.dim() == 2 ? all.select(1, group) : all).expand({1, outputs});
    };
    const Scaling tried{
        searches ? candidate_scales(start, spec, *layer.target, tensor_scale) : of_block(scaling.scale),
        of_block(scaling.zero_point)};
    const auto [rounded, chosen] = sweep_block(start, own, factors.feedback(first, end, first),
                                               factors.pivots.slice(0, first, end).square(), tried, spec);
    values.index_copy_(0, factors.order.slice(0, first, end), rounded);
    errors.append(own - rounded);
    if (searches) scaling.scale.select(1, group).copy_(chosen);
  }
  // A view, so that the copy is made once the errors are freed.
  return values.t();
}

/// As `solve`, a few outputs at a time. Each passes its error on to the later ones, where the layer's
/// curvature says that the model will not notice (Tseng et al., 2025).
Tensor solve_across_outputs(const Tensor& wanted, const Factorization& factors, const Layer& layer,
                            const Tensor& tensor_scale, Scaling& scaling) {
  constexpr int64_t kTurns = 16;
  constexpr int64_t kFewestInTurn = 8;
  const Tensor values = wanted.new_empty({wanted.size(1), wanted.size(0)});
  const bool by_output = scaling.scale.dim() > 0;
  int64_t offset = 0;
  for (const Tensor& block : layer.sensitivity.curvature) {
    const Factorization outputs = factorize(block, layer.name);
    const Tensor order = outputs.order + offset;
    const Tensor errors = wanted.t().index_select(0, order);
    const int64_t size = std::max(order.numel() / kTurns, kFewestInTurn);
    for (int64_t first = 0; first < order.numel(); first += size) {
      const int64_t end = std::min(first + size, order.numel());
      const Tensor rows = outputs.feedback(first, end, 0);
      const Tensor shares =
          at::linalg_solve_triangular(rows.slice(1, first, end), rows.slice(1, 0, first), /*upper=*/false);
      const Tensor own = errors.slice(0, first, end);
      const Tensor chosen = order.slice(0, first, end);
      const auto part_of = [&](const Tensor& all) { return by_output ? all.index_select(0, chosen) : all; };
      Scaling part{part_of(scaling.scale), part_of(scaling.zero_point)};
      const Tensor rounded = solve(own.addmm(shares, errors.slice(0, 0, first)).t().contiguous(), factors,
                                   layer, tensor_scale, part);
      values.index_copy_(0, chosen, rounded);
      own.sub_(rounded.index_select(1, factors.order));
      if (by_output) scaling.scale.index_copy_(0, chosen, part.scale);
    }
    offset += block.size(0);
  }
  return values;
}

class Gptq : public Step {
 public:
  Phase phase() const override { return Phase::rounding; }

  void on_group(GroupFit& fit) override {
    std::map<int64_t, Factorization> factorizations;
    for (Layer* layer : fit.group().layers) {
      const auto& quantizer = layer->weight_site.quantizer;
      if (!quantizer || !quantizer->enabled) continue;
      const Spec& spec = quantizer->spec();
      if (spec.axis.value_or(0) != 0) {
        fit.note({"gptq", layer->name, false, "rounded plainly, since its scales run along its inputs"});
        continue;
      }
      if (!factorizations.contains(spec.group_size))
        factorizations[spec.group_size] =
            factorize(fit.moments(), spec.group_size, fit.group().writes_residual, layer->name);
      round_layer(fit, *layer, factorizations[spec.group_size]);
    }
  }

  void end(ModelFit& fit) override {
    std::set<const Layer*> grouped;
    for (const Group& group : fit.model.groups()) grouped.insert(group.layers.begin(), group.layers.end());
    for (const Layer* layer : fit.model.layers()) {
      if (grouped.contains(layer) || !layer->weight_site.quantizer || layer->weight_site.role != Role::weight)
        continue;
      fit.note({"gptq", layer->name, false,
                "rounded plainly, since it shares a weight, or is a grouped or transposed convolution"});
    }
  }

 private:
  static void round_layer(GroupFit& fit, Layer& layer, const Factorization& factors) {
    const auto [first, end] = fit.rows_of(layer);
    const Tensor weight = fit.weight().slice(0, first, end);
    Tensor wanted = weight.t().contiguous().index_select(0, factors.order);
    if (factors.shift.defined()) wanted.add_(factors.shift.slice(1, first, end));

    Quantizer& quantizer = *layer.weight_site.quantizer;
    layer.observe_weight(weight);
    const Scaling plain = scaling_for(quantizer.range(), quantizer.spec());
    Scaling searched{plain.scale.clone(), plain.zero_point};
    // Twice the plain one, since passing errors on can raise the weight's peak.
    const Tensor tensor_scale =
        quantizer.spec().fp8_scale
            ? tensor_scale_for(quantizer.range(), quantizer.spec()).to(weight.device()) * 2
            : Tensor();
    const auto solver = layer.sensitivity.curvature.empty() ? solve : solve_across_outputs;
    const Tensor values =
        solver(std::exchange(wanted, {}), factors, layer, tensor_scale, searched).contiguous();
    const double before = fit.error(layer, fake_quantize(weight, quantizer.spec(), plain));
    const double after = fit.error(layer, values);
    const bool applied = after < before;
    // Either way it gets codes now, since the range just seen goes stale when a later division is folded in.
    if (applied) fit.set_rounded(layer, values, searched);
    if (!applied) fit.rounded(layer);
    fit.note({"gptq", layer.name, applied,
              applied ? "solved" : "rounded plainly, which did better on held-out rows", before, after});
  }
};

const bool kGptqRegistered = register_step("gptq", [] { return std::make_shared<Gptq>(); });

}  // namespace
}  // namespace wrapq
