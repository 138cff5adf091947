// GPTQ (Frantar et al., 2023), in the form that needs one factorization (LDLQ, Chee et al., 2023). It
// minimizes
//   |X Q' - Y|^2 + (Q - W) damping (Q - W)'
// over rounded weights Q, where X comes from the model as rounded so far and Y from the float model.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/linspace.h>

#include <set>

#include "core/block_specs.h"
#include "core/ops/launch.h"
#include "steps/choice.h"
#include "wrapq/core/error.h"
#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

constexpr int64_t kUngroupedBlock = 64;
/// There a block costs its launches.
constexpr int64_t kUngroupedGpuBlock = 128;
constexpr int64_t kRowsAtOnce = 256;
constexpr double kLeastDamping = 0.01;
/// Making up for earlier layers overfits sooner than rounding does, so it is damped this many times more.
constexpr double kReaderCaution = 4;
constexpr double kWriterCaution = 6;
constexpr int64_t kScalesTried = 24;
/// E4M3 has about five numbers in the range that is searched.
constexpr int64_t kFp8ScalesTried = 8;

/// The damped Hessian in the order of rounding, as (I + feedback) diag(costs) (I + feedback)'.
struct Factorization {
  /// Some rows of the feedback. Entry [k, j] is how much of column j's error goes to the later column k.
  Tensor feedback(int64_t first, int64_t end) const {
    const int64_t width = order.numel();
    const Tensor rows = reversed_factor.t().slice(0, width - end, width - first).flip({0, 1});
    return rows.div_(pivots.slice(0, first, end).unsqueeze(1));
  }

  Tensor order;
  /// Cholesky's factor of the reversed matrix. Reversed again, it is the upper factor that sweeps need.
  Tensor reversed_factor;
  /// The square roots of the costs.
  Tensor pivots;
  /// What takes the float weight to the best unrounded one, [in, out], in that order. May be undefined.
  Tensor shift;
};

/// The columns that matter most go first, while there are others to take their error. Groups stay together.
Tensor rounding_order(const Tensor& diagonal, int64_t group_size) {
  const int64_t width = diagonal.numel();
  const int64_t size = group_size > 0 ? std::min(group_size, width) : width;
  const int64_t whole = width / size * size;
  const Tensor groups = diagonal.slice(0, 0, whole).view({-1, size});
  const Tensor within = groups.argsort(/*stable=*/true, 1, /*descending=*/true) +
                        at::arange(0, whole, size, diagonal.options().dtype(at::kLong)).unsqueeze(1);
  const Tensor ordered =
      within.index_select(0, groups.sum(1).argsort(/*stable=*/true, 0, /*descending=*/true));
  return at::cat({ordered.flatten(), at::arange(whole, width, ordered.options())});
}

/// The lower Cholesky factor of `hessian`, with rows and columns in `order`, damped by at least `strength`.
Tensor damped_cholesky(const Tensor& hessian, const Tensor& order, double strength, const std::string& name) {
  // The median, since one massive channel would swamp a mean.
  const Tensor diagonal = hessian.diagonal().index_select(0, order);
  const Tensor typical = diagonal.masked_fill(diagonal == 0, NAN).nanmedian().nan_to_num(1);
  const Tensor damping = (diagonal + typical) / 2;
  Tensor failure = hessian.new_empty({}, at::kInt);
  Tensor matrix = hessian.new_empty(hessian.sizes()).t();
  for (int attempt = 0; attempt < 6; ++attempt, strength *= 10) {
    // In parts and in place, since matrices of this size set a large model's peak memory.
    for (int64_t first = 0; first < order.numel(); first += kRowsAtOnce) {
      InterruptionScope::poll();
      Tensor part = matrix.t().slice(0, first, first + kRowsAtOnce);
      at::index_select_out(part, hessian.index_select(0, order.slice(0, first, first + kRowsAtOnce)), 1,
                           order);
    }
    matrix.diagonal().add_(damping, strength);
    at::linalg_cholesky_ex_out(matrix, failure, matrix);
    if (failure.item<int>() == 0) return matrix;
  }
  fail(
      "gptq: the inputs of '{}' are too large for their Hessian to be factorized. Skip the layer, or drop "
      "the step.",
      name);
}

/// As `cholesky_solve`, which would copy both matrices. It overwrites `right`.
Tensor solve_with_factor(const Tensor& lower, Tensor right) {
  at::linalg_solve_triangular_out(right, lower, right, /*upper=*/false);
  InterruptionScope::poll();
  return at::linalg_solve_triangular_out(right, lower.t(), right, /*upper=*/true);
}

Factorization factorize(const Tensor& hessian, const Tensor& order, double doubt, const std::string& name) {
  const Tensor factor = damped_cholesky(hessian, order.flip(0), kLeastDamping + doubt, name);
  return {.order = order, .reversed_factor = factor, .pivots = factor.diagonal().flip(0)};
}

Factorization factorize(const Moments& moments, int64_t group_size, bool writes_residual,
                        const std::string& name) {
  const Tensor order = rounding_order(moments.hessian.diagonal(), group_size);
  // The fewer rows there are for each column, the less they are to be believed.
  const double doubt = static_cast<double>(order.numel()) / moments.rows;
  Tensor shift;
  if (moments.pull.defined()) {
    const Tensor reversed = order.flip(0);
    const double caution = writes_residual ? kWriterCaution : kReaderCaution;
    const Tensor cautious = damped_cholesky(moments.hessian, reversed, kLeastDamping + caution * doubt, name);
    shift = solve_with_factor(cautious, moments.pull.index_select(0, reversed)).flip(0);
  }
  Factorization result = factorize(moments.hessian, order, doubt, name);
  result.shift = shift;
  return result;
}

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
Tensor solve(const Tensor& wanted, const Factorization& factors, const Layer& layer, Scaling& scaling) {
  const Spec& spec = layer.weight_site.quantizer->spec();
  const bool is_grouped = spec.granularity == Granularity::group;
  const bool searches = is_grouped && spec.is_symmetric() && !spec.format.starts_with("uint") &&
                        !spec.power_of_two && !is_block_format(spec);
  // Twice the plain one, since passing errors on can raise the weight's peak.
  const Tensor tensor_scale =
      searches && spec.fp8_scale
          ? tensor_scale_for(layer.weight_site.quantizer->range(), spec).to(wanted.device()) * 2
          : Tensor();
  const int64_t size = is_grouped ? spec.group_size : wanted.is_cpu() ? kUngroupedBlock : kUngroupedGpuBlock;
  const int64_t outputs = wanted.size(1);
  const Tensor order = factors.order.cpu();
  const Tensor values = wanted.new_empty(wanted.sizes());
  const Tensor errors = wanted.new_empty(wanted.sizes());
  for (int64_t first = 0; first < wanted.size(0); first += size) {
    InterruptionScope::poll();
    const int64_t end = std::min(first + size, wanted.size(0));
    const Tensor rows = factors.feedback(first, end);
    const Tensor own = wanted.slice(0, first, end);
    const Tensor start = first == 0 ? own : own.addmm(rows.slice(1, 0, first), errors.slice(0, 0, first));
    const int64_t group = is_grouped ? order[first].item<int64_t>() / size : 0;
    const auto of_block = [&](const Tensor& all) {
      return (all.dim() == 2 ? all.select(1, group) : all).expand({1, outputs});
    };
    const Scaling tried{
        searches ? candidate_scales(start, spec, *layer.target, tensor_scale) : of_block(scaling.scale),
        of_block(scaling.zero_point)};
    const auto [rounded, chosen] = sweep_block(start, own, rows.slice(1, first, end),
                                               factors.pivots.slice(0, first, end).square(), tried, spec);
    values.slice(0, first, end).copy_(rounded);
    errors.slice(0, first, end).copy_(own).sub_(rounded);
    if (searches) scaling.scale.select(1, group).copy_(chosen);
  }
  return errors.index_copy_(0, factors.order, values).t().contiguous();
}

/// As `solve`, a few outputs at a time. Each passes its error on to the later ones, where the layer's
/// curvature says that the model will not notice (Tseng et al., 2025).
Tensor solve_across_outputs(const Tensor& wanted, const Factorization& factors, const Layer& layer,
                            Scaling& scaling) {
  constexpr int64_t kTurns = 16;
  constexpr int64_t kFewestInTurn = 8;
  const Tensor values = wanted.new_empty({wanted.size(1), wanted.size(0)});
  const bool by_output = scaling.scale.dim() > 0;
  int64_t offset = 0;
  for (const Tensor& block : layer.sensitivity.curvature) {
    const Factorization outputs = factorize(block, rounding_order(block.diagonal(), 0), 0, layer.name);
    const Tensor order = outputs.order + offset;
    const Tensor errors = wanted.t().index_select(0, order);
    const int64_t size = std::max(order.numel() / kTurns, kFewestInTurn);
    for (int64_t first = 0; first < order.numel(); first += size) {
      const int64_t end = std::min(first + size, order.numel());
      const Tensor rows = outputs.feedback(first, end);
      const Tensor shares =
          at::linalg_solve_triangular(rows.slice(1, first, end), rows.slice(1, 0, first), /*upper=*/false);
      const Tensor own = errors.slice(0, first, end);
      const Tensor chosen = order.slice(0, first, end);
      const auto part_of = [&](const Tensor& all) { return by_output ? all.index_select(0, chosen) : all; };
      Scaling part{part_of(scaling.scale), part_of(scaling.zero_point)};
      const Tensor rounded =
          solve(own.addmm(shares, errors.slice(0, 0, first)).t().contiguous(), factors, layer, part);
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
    const auto solver = layer.sensitivity.curvature.empty() ? solve : solve_across_outputs;
    const Tensor values = solver(std::exchange(wanted, {}), factors, layer, searched);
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
