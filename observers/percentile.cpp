#include "wrapq/observers/percentile.h"

#include "observers/checks.h"
#include "observers/distribution.h"

namespace wrapq {
namespace {

const bool kPercentileRegistered = register_observer(
    "percentile", [](const Spec& spec) { return std::make_shared<PercentileObserver>(spec); });

}  // namespace

// The lower limit catches a fraction, such as 0.999, given for a percentage.
PercentileObserver::PercentileObserver(const Spec& spec)
    : percentile_(observers::bounded_option(spec, "percentile", 99.99, 50, 100)) {
  observers::refuse_unknown_options(spec, "percentile", {"percentile", "of_magnitudes"});
  observers::require_per_tensor(spec, "percentile");
}

Range PercentileObserver::range(const Spec& spec) const {
  using Values = observers::Distribution::Values;
  const auto option = spec.observer_options.find("of_magnitudes");
  const bool symmetric =
      spec.is_symmetric() || (option != spec.observer_options.end() && option->second != 0);
  const observers::Distribution data(*this, symmetric ? Values::magnitudes : Values::all);
  const double clipped = (1 - percentile_ / 100) / (symmetric ? 1 : 2);
  const double high = data.quantile(1 - clipped);
  const double low = symmetric ? -high : data.quantile(clipped);
  // Data so sparse that only zeros are left would lose every value that it has.
  if (low == 0 && high == 0) return data.range(data.extremes);
  return data.range({static_cast<float>(low), static_cast<float>(high)});
}

}  // namespace wrapq
