#pragma once

#include <functional>

#include "observers/distribution.h"

namespace wrapq::observers {

/// The values that one candidate range can round to.
struct Grid {
  /// By the library's own kernel, so a search sees every format as it will be used.
  Eigen::ArrayXf round(const Eigen::ArrayXf& values) const;

  const Spec& spec;
  Format format;
  Scaling scaling;
  double scale;
  double zero_point;
};

using GridCost = std::function<double(const Grid&)>;

/// The bounds within `extremes` whose grid under `spec` costs least; of equals, the wider.
///
/// It tries ranges down to 1/4096 of the whole, coarsely and then finely, to within about half a percent.
/// Both ends are clipped at one magnitude first; an asymmetric spec's ends are then moved in turn.
Bounds cheapest_bounds(Bounds extremes, const Spec& spec, const GridCost& cost);

}  // namespace wrapq::observers
