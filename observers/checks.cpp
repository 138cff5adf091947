#include "observers/checks.h"

#include <ATen/ops/isfinite.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "wrapq/core/error.h"

namespace wrapq::observers {

void refuse_unknown_options(const Spec& spec, std::string_view observer,
                            std::initializer_list<std::string> known) {
  for (const auto& [name, value] : spec.observer_options) {
    if (std::ranges::count(known, name) > 0) continue;
    fail("the observer '{}' has no option '{}'. It takes {}.", observer, name,
         std::empty(known) ? "none" : fmt::format("'{}'", fmt::join(known.begin(), known.end(), "', '")));
  }
}

double bounded_option(const Spec& spec, const std::string& name, double fallback, double above, double most) {
  const auto found = spec.observer_options.find(name);
  if (found == spec.observer_options.end()) return fallback;
  if (found->second > above && found->second <= most) return found->second;
  fail("the observer option '{}' must be above {} and at most {}, not {}. Its default is {}.", name, above,
       most, found->second, fallback);
}

Spec with_granularity(Spec spec) {
  if (!spec.granularity) spec.granularity = spec.group_size > 0 ? Granularity::group : Granularity::tensor;
  return spec;
}

void require_per_tensor(const Spec& spec, std::string_view observer) {
  const auto granularity = with_granularity(spec).granularity.value_or(Granularity::tensor);
  if (granularity == Granularity::tensor) return;
  fail("the observer '{}' needs the granularity 'tensor', not '{}'. Set that, or use 'minmax' or 'mse'.",
       observer, granularity_name(granularity));
}

void check_state(const TensorMap& state, std::initializer_list<std::string> keys) {
  std::vector<std::string> given;
  for (const auto& [key, tensor] : state) {
    if (tensor.defined()) given.push_back(key);
  }
  if (std::ranges::is_permutation(given, keys)) return;
  fail("merge: this observer's state has the tensors {}, not {}. Merge observers of one kind.",
       std::vector<std::string>(keys), given);
}

Range range_in_state(const TensorMap& state) {
  const auto& low = state.at("low");
  const auto& high = state.at("high");
  if (low.sizes() != high.sizes()) {
    fail("a range's low and high must have one shape, not {} and {}.", low.sizes().vec(), high.sizes().vec());
  }
  return {low.detach().to(at::kFloat), high.detach().to(at::kFloat)};
}

std::vector<int64_t> common_shape(const Tensor& before, const Tensor& now) {
  const auto rank = std::min(before.dim(), now.dim());
  const auto shape = before.sizes().slice(before.dim() - rank);
  if (before.numel() != now.numel() || shape != now.sizes().slice(now.dim() - rank) ||
      c10::multiply_integers(shape) != now.numel()) {
    fail(
        "an observer's ranges had the shape {} and now have {}, but static scales need the same slices in "
        "every "
        "batch. Use a dynamic spec, or a coarser granularity.",
        before.sizes().vec(), now.sizes().vec());
  }
  return shape.vec();
}

Range finished_range(const Range& seen) {
  if (!seen.low.defined()) fail("the observer has seen no data, so it has no range. Calibrate first.");
  const auto empty = seen.low.gt(seen.high);
  Range range{seen.low.masked_fill(empty, 0), seen.high.masked_fill(empty, 0)};
  if (!at::isfinite(range.low).logical_and(at::isfinite(range.high)).all().item<bool>()) {
    fail("the observer saw NaN or +inf, and ranges need finite values. Reset it, and drop that batch.");
  }
  return range;
}

}  // namespace wrapq::observers
