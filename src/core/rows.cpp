#include "core/rows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "wrapq/core/gemm.h"
#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

Tensor some_rows(const Tensor& rows, int64_t most) {
  constexpr int64_t kLongestKept = 2;
  const Tensor longest = std::get<1>(at::linalg_vector_norm(rows, 2, {1}).topk(kLongestKept));
  const Tensor chosen = rows.new_zeros({rows.size(0)}, at::kBool);
  chosen.index_fill_(0, at::cat({spread_indices(rows.size(0), most - kLongestKept, rows.device()), longest}),
                     true);
  return rows.index_select(0, chosen.nonzero().flatten());
}

Tensor some_patches(const Layer& layer, const Tensor& input, int64_t most) {
  const Layer::Window& window = layer.window;
  const int64_t axes = layer.weight.dim() - 2;
  std::vector<int64_t> padding;
  for (int64_t axis = axes - 1; axis >= 0; --axis)
    padding.insert(padding.end(), {window.padding[axis], window.padding[axes + axis]});
  const bool is_padded = std::ranges::any_of(padding, [](int64_t size) { return size != 0; });
  Tensor patches = is_padded ? at::constant_pad_nd(input, padding) : input;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t span = (layer.weight.size(axis + 2) - 1) * window.dilation[axis] + 1;
    if (patches.size(axis + 2) < span) return {};
    patches = patches.unfold(axis + 2, span, window.stride[axis]).slice(-1, 0, span, window.dilation[axis]);
  }
  // Now [batch, positions..., channels, kernel...]. An even spread could meet only one column of an image.
  patches = patches.movedim(1, axes + 1);
  const int64_t count = c10::multiply_integers(patches.sizes().slice(0, axes + 1));
  Tensor chosen = spread_indices(count, most, input.device());
  if (count > most)
    chosen = chosen + (at::arange(most, chosen.options()).square() * 7919).remainder(count / most);
  std::vector<std::optional<Tensor>> position(axes + 1);
  for (int64_t axis = axes; axis >= 0; --axis) {
    position[axis] = chosen.remainder(patches.size(axis));
    chosen = chosen.div(patches.size(axis), "floor");
  }
  return patches.index(c10::List<std::optional<Tensor>>(position)).flatten(1);
}

}  // namespace

Tensor input_rows(const Layer& layer, const Tensor& input, int64_t most) {
  if (layer.kind == Layer::Kind::convolution) return some_patches(layer, input.to(at::kFloat), most);
  const Tensor rows = PaddingScope::strip(input, layer.input_site.token_axis).reshape({-1, input.size(-1)});
  return rows.size(0) > most ? some_rows(rows.to(at::kFloat), most) : rows.to(at::kFloat, false, true);
}

Rows join_rows(const std::vector<Rows>& parts) {
  Rows joined;
  for (const auto& [name, field] : kRowFields) {
    std::vector<Tensor> tensors;
    for (const Rows& part : parts) {
      if ((part.*field).defined()) tensors.push_back(part.*field);
    }
    if (!tensors.empty()) joined.*field = tensors.size() == 1 ? tensors.front() : at::cat(tensors);
  }
  return joined;
}

Rows slice_rows(const Rows& rows, int64_t first, int64_t end) {
  Rows part;
  for (const auto& [name, field] : kRowFields) {
    if ((rows.*field).defined()) part.*field = (rows.*field).slice(0, first, end);
  }
  return part;
}

Rows select_rows(const Rows& rows, const Tensor& indices) {
  Rows selected;
  for (const auto& [name, field] : kRowFields) {
    if ((rows.*field).defined() && indices.numel() > 0)
      selected.*field = (rows.*field).index_select(0, indices);
  }
  return selected;
}

Tensor spread_indices(int64_t size, int64_t count, at::Device device) {
  const int64_t taken = std::min(size, count);
  return (at::arange(taken, at::TensorOptions(device).dtype(at::kLong)) * size)
      .div(std::max<int64_t>(taken, 1), "floor");
}

Rows gather_rows(const Rows& own, Peers& peers, at::Device device) {
  TensorMap named;
  for (const auto& [name, field] : kRowFields) {
    if ((own.*field).defined()) named[name] = own.*field;
  }
  std::vector<Rows> parts;
  for (const TensorMap& theirs : peers.gather(named)) {
    Rows& part = parts.emplace_back();
    for (const auto& [name, field] : kRowFields) {
      if (theirs.contains(name)) part.*field = theirs.at(name).to(device);
    }
  }
  return join_rows(parts);
}

Tensor capping_factors(const Tensor& norms, double most) {
  const Tensor typical = norms.masked_fill(norms == 0, NAN).nanmedian();
  return (typical * most / norms).nan_to_num(1).clamp_max(1);
}

Tensor row_weights(const Rows& rows) {
  // In typical rows' lengths. A longer row counts as if it were this long.
  constexpr double kLongestInput = 4;
  constexpr double kLongestResidual = 1.5;
  Tensor weights = capping_factors(at::linalg_vector_norm(rows.input, 2, {1}), kLongestInput);
  if (rows.residual_norm.defined())
    weights = weights.minimum(capping_factors(rows.residual_norm, kLongestResidual));
  if (rows.cost.defined()) {
    // A cost comes from one draw, so a row's squared error counts only by its root, and within bounds.
    constexpr double kLeastEmphasis = 0.5;
    constexpr double kMostEmphasis = 6;
    weights *= (rows.cost / rows.cost.median()).nan_to_num(1).pow(0.25).clamp(kLeastEmphasis, kMostEmphasis);
  }
  return weights.unsqueeze(1);
}

ProductOperand::ProductOperand(const Tensor& rows) {
  if (!rows.is_cpu() || !has_exact_integer_gemm(/*bounded_codes=*/false)) {
    values_ = rows;
    return;
  }
  const Spec spec{.format = "int8", .granularity = Granularity::channel, .axis = 1};
  scale_ = scaling_for(slice_range(rows, spec), spec).scale;
  values_ = quantize_tensor(rows, spec.format, scale_);
}

void ProductOperand::add_own_product(Tensor& sum) const {
  // The sum is symmetric, so each band is multiplied only from the diagonal on.
  constexpr int64_t kBand = 256;
  for (int64_t first = 0; first < sum.size(0); first += kBand) {
    const int64_t end = first + kBand;
    const Tensor band = fast_linear(transposed_.slice(0, first), transposed_.slice(0, first, end));
    sum.slice(0, first).slice(1, first, end).add_(band);
    sum.slice(0, first, end).slice(1, end).add_(band.slice(0, kBand).t());
  }
}

void ProductOperand::add_product(Tensor& sum, const ProductOperand& other) {
  if (!transposed_.defined()) transposed_ = values_.t().contiguous();
  if (!scale_.defined() && &other == this && sum.is_cpu()) return add_own_product(sum);
  if (!scale_.defined()) {
    sum.add_(fast_linear(transposed_, other.values_.t()));
    return;
  }
  // In parts, or a wide layer's sum would be in memory three times.
  constexpr int64_t kElementsInPart = 1 << 22;
  const int64_t step = std::max<int64_t>(kElementsInPart / sum.size(1), 1);
  for (int64_t first = 0; first < sum.size(0); first += step) {
    InterruptionScope::poll();
    const auto part = [&](const Tensor& matrix) { return matrix.slice(0, first, first + step); };
    const Tensor products = at::_int_mm(part(transposed_), other.values_);
    part(sum).addcmul_(products.to(at::kFloat).mul_(other.scale_), part(scale_.t()));
  }
}

}  // namespace wrapq
