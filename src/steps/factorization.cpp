#include "steps/factorization.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include "wrapq/core/error.h"
#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

constexpr int64_t kRowsAtOnce = 256;
constexpr double kLeastDamping = 0.01;
/// Making up for earlier layers overfits sooner than rounding does, so it is damped this many times more.
constexpr double kReaderCaution = 4;
constexpr double kWriterCaution = 6;

[[noreturn]] void refuse_inputs(const std::string& name) {
  fail(
      "gptq: the inputs of '{}' are too large for their Hessian to be factorized. Skip the layer, or drop "
      "the step.",
      name);
}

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

/// What a strength of 1 adds to a Hessian's diagonal.
Tensor damping_for(const Tensor& diagonal) {
  // The median, since one massive channel would swamp a mean.
  return (diagonal + diagonal.masked_fill(diagonal == 0, NAN).nanmedian().nan_to_num(1)) / 2;
}

/// The lower Cholesky factor of `hessian`, with rows and columns in `order`, damped by at least `strength`.
Tensor damped_cholesky(const Tensor& hessian, const Tensor& order, double strength, const std::string& name) {
  const Tensor damping = damping_for(hessian.diagonal().index_select(0, order));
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
  refuse_inputs(name);
}

/// As `cholesky_solve`, which would copy both matrices. It overwrites `right`.
Tensor solve_with_factor(const Tensor& lower, Tensor right) {
  at::linalg_solve_triangular_out(right, lower, right, /*upper=*/false);
  InterruptionScope::poll();
  return at::linalg_solve_triangular_out(right, lower.t(), right, /*upper=*/true);
}

Tensor cholesky_of(const Tensor& matrix, const std::string& name) {
  const auto [lower, failure] = at::linalg_cholesky_ex(matrix);
  if (failure.item<int>() != 0) refuse_inputs(name);
  return lower;
}

Factorization factorize_whole(const Tensor& hessian, const Tensor& order, double strength,
                              const std::string& name) {
  const Tensor factor = damped_cholesky(hessian, order.flip(0), strength, name);
  return {.order = order, .pivots = factor.diagonal().flip(0), .reversed_factor = factor};
}

/// The same for the Hessian columns columns' + diag(damping), whose `columns` are [in, rows] and in `order`.
/// Eliminating some of them leaves a matrix of the same form, with a `core` between the two sides.
Factorization factorize_low_rank(const Tensor& columns, const Tensor& damping, const Tensor& order,
                                 const std::string& name) {
  Factorization result{.order = order,
                       .pivots = damping.new_empty(damping.sizes()),
                       .receivers = columns.new_empty(columns.sizes()),
                       .senders = columns};
  const Tensor core = at::eye(columns.size(1), columns.options());
  for (int64_t end = columns.size(0); end > 0; end -= kRowsAtOnce) {
    InterruptionScope::poll();
    const auto part = [&](const Tensor& all) {
      return all.slice(0, std::max<int64_t>(end - kRowsAtOnce, 0), end);
    };
    const Tensor reversed = part(columns).flip(0);
    const Tensor through_core = reversed.mm(core);
    const Tensor lower = cholesky_of(through_core.mm(reversed.t()).add_(part(damping).flip(0).diag()), name);
    const Tensor generators = at::linalg_solve_triangular(lower, through_core, /*upper=*/false);
    core.addmm_(generators.t(), generators, 1, -1);
    part(result.pivots).copy_(lower.diagonal().flip(0));
    part(result.receivers).copy_((generators / lower.diagonal().unsqueeze(1)).flip(0));
  }
  return result;
}

/// Divides `right` by that Hessian, with Woodbury's identity.
Tensor solve_low_rank(const Tensor& columns, const Tensor& damping, const Tensor& right,
                      const std::string& name) {
  const Tensor scaled = columns / damping.unsqueeze(1);
  const Tensor core = scaled.t().mm(columns);
  core.diagonal().add_(1);
  const Tensor explained = solve_with_factor(cholesky_of(core, name), scaled.t().mm(right));
  return (right / damping.unsqueeze(1)).addmm_(scaled, explained, 1, -1);
}

}  // namespace

Tensor Factorization::feedback(int64_t first, int64_t end, int64_t from) const {
  if (has_low_rank()) {
    Tensor rows = receivers.slice(0, first, end).mm(senders.slice(0, from, end).t()).tril_(first - from);
    rows.diagonal(first - from).fill_(1);
    return rows;
  }
  const int64_t width = order.numel();
  const Tensor rows =
      reversed_factor.t().slice(0, width - end, width - first).slice(1, width - end, width - from);
  return rows.flip({0, 1}).div_(pivots.slice(0, first, end).unsqueeze(1));
}

Factorization factorize(const Tensor& hessian, const std::string& name) {
  return factorize_whole(hessian, rounding_order(hessian.diagonal(), 0), kLeastDamping, name);
}

Factorization factorize(const Moments& moments, int64_t group_size, bool writes_residual,
                        const std::string& name) {
  const Tensor diagonal = moments.root.defined() ? moments.root.square().sum(0) : moments.products.diagonal();
  const Tensor order = rounding_order(diagonal, group_size);
  // The fewer rows there are for each column, the less they are to be believed.
  const double doubt = static_cast<double>(order.numel()) / moments.rows;
  const double strength = kLeastDamping + doubt;
  const double cautious = kLeastDamping + (writes_residual ? kWriterCaution : kReaderCaution) * doubt;
  Tensor shift;
  Factorization result;
  if (moments.root.defined()) {
    const Tensor columns = moments.root.t().index_select(0, order);
    const Tensor damping = damping_for(diagonal.index_select(0, order));
    if (moments.pull.defined())
      shift = solve_low_rank(columns, damping * cautious, moments.pull.index_select(0, order), name);
    result = factorize_low_rank(columns, damping * strength, order, name);
  } else {
    const Tensor reversed = order.flip(0);
    if (moments.pull.defined()) {
      shift = solve_with_factor(damped_cholesky(moments.products, reversed, cautious, name),
                                moments.pull.index_select(0, reversed))
                  .flip(0);
    }
    result = factorize_whole(moments.products, order, strength, name);
  }
  result.shift = shift;
  return result;
}

CarriedErrors::CarriedErrors(const Factorization& factors, int64_t outputs)
    : factors_(factors),
      errors_(factors.has_low_rank() ? factors.pivots.new_zeros({factors.senders.size(1), outputs})
                                     : factors.pivots.new_empty({factors.order.numel(), outputs})) {}

Tensor CarriedErrors::added_to(const Tensor& wanted) const {
  const int64_t end = done_ + wanted.size(0);
  if (done_ == 0) return wanted;
  if (factors_.has_low_rank()) return wanted.addmm(factors_.receivers.slice(0, done_, end), errors_);
  return wanted.addmm(factors_.feedback(done_, end, 0).slice(1, 0, done_), errors_.slice(0, 0, done_));
}

void CarriedErrors::append(const Tensor& errors) {
  const int64_t first = std::exchange(done_, done_ + errors.size(0));
  if (factors_.has_low_rank()) {
    errors_.addmm_(factors_.senders.slice(0, first, done_).t(), errors);
  } else {
    errors_.slice(0, first, done_).copy_(errors);
  }
}

}  // namespace wrapq
