#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "wrapq/core/observer.h"

// What the built-in observers ask of their specs, their states and their data.
namespace wrapq::observers {

void refuse_unknown_options(const Spec& spec, std::string_view observer,
                            std::initializer_list<std::string> known = {});

/// The option `name`, which must lie in (`above`, `most`].
double bounded_option(const Spec& spec, const std::string& name, double fallback, double above, double most);

/// `spec` with its granularity set. An observer cannot tell a weight from an activation, so unset is per
/// tensor.
Spec with_granularity(Spec spec);
void require_per_tensor(const Spec& spec, std::string_view observer);

/// Throws unless `state` has just these tensors.
void check_state(const TensorMap& state, std::initializer_list<std::string> keys);
/// A state's `low` and `high`.
Range range_in_state(const TensorMap& state);

/// The shape in which two ranges of the same slices combine. Tensors of different ranks, such as [tokens,
/// width] and [batch, length, width], differ only in leading ones, and the shorter shape broadcasts against
/// both.
std::vector<int64_t> common_shape(const Tensor& before, const Tensor& now);

/// A copy to hand out, with zeros for slices that held only mask values. Throws for no data, NaN and +inf.
Range finished_range(const Range& seen);

}  // namespace wrapq::observers
