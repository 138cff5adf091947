// Finds the way of choosing ranges that best explains a file's scales.
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "onnx/inspect/recovery.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

using Fit = RecoveredRecipe::ObserverFit;

/// The simpler come first, and win a tie.
std::vector<Fit> candidates() {
  std::vector<Fit> all{{"minmax"}, {"moving_average"}, {"moving_average", {{"momentum", 0.01}}}};
  for (const double percentile : {99.999, 99.99, 99.9, 99.0}) {
    all.push_back({"percentile", {{"percentile", percentile}}});
    all.push_back({"percentile", {{"percentile", percentile}, {"of_magnitudes", 1}}});
  }
  all.insert(all.end(), {{"entropy"}, {"mse"}});
  return all;
}

Spec with_observer(Spec spec, const Fit& fit) {
  spec.observer = fit.observer;
  spec.observer_options = fit.options;
  return spec;
}

bool can_be_ranked(const Spec& spec) { return !spec.dynamic && spec.granularity == Granularity::tensor; }

/// All candidates on one tensor. Those that search a histogram share one.
class Contest {
 public:
  Contest(Spec spec, double scale, const std::vector<Fit>& fits) : spec_(std::move(spec)), scale_(scale) {
    for (const Fit& fit : fits) {
      const bool has_own = fit.observer == "minmax" || fit.observer == "moving_average";
      watchers_.push_back(has_own ? make_observer(with_observer(spec_, fit)) : nullptr);
    }
    histogram_ = make_observer(with_observer(spec_, {"percentile"}));
  }

  void observe(const Tensor& x) {
    for (const auto& watcher : watchers_) {
      if (watcher) watcher->observe(x);
    }
    histogram_->observe(x);
    has_data = true;
  }

  double error(size_t index, const Fit& fit) const {
    // A few tensors that a tool treats in a way of its own must not decide.
    constexpr double kMostCounted = 0.5;
    const Spec spec = with_observer(spec_, fit);
    std::shared_ptr<Observer> observer = watchers_[index];
    if (!observer) {
      observer = make_observer(spec);
      observer->merge(histogram_->state());
    }
    return std::min(std::abs(scaling_for(observer->range(spec), spec).scale.item<double>() / scale_ - 1),
                    kMostCounted);
  }

  bool has_data = false;

 private:
  Spec spec_;
  double scale_;
  std::vector<std::shared_ptr<Observer>> watchers_;
  std::shared_ptr<Observer> histogram_;
};

/// Padding stays in, since other tools do not know of it.
class Contests : public Tap {
 public:
  Tensor visit(const Site& site, const Tensor& x) override {
    if (const auto found = by_site.find(&site); found != by_site.end() && x.numel() > 0)
      found->second.observe(x);
    return x;
  }

  std::map<const Site*, Contest> by_site;
};

void adopt(const Fit& fit, Recipe& recipe) {
  for (std::optional<Spec>* spec : {&recipe.inputs, &recipe.activations}) {
    if (*spec && can_be_ranked(**spec)) *spec = with_observer(**spec, fit);
  }
  for (auto& [pattern, spec] : recipe.overrides) {
    if (can_be_ranked(spec) && !pattern.ends_with("weight_quantizer")) spec = with_observer(spec, fit);
  }
}

}  // namespace

RecoveredRecipe recover_recipe(const std::filesystem::path& path, const OnnxModel& float_model,
                               const BatchSource& data, const Progress& progress) {
  const exporting::Survey survey(path);
  const exporting::WantedRoundings wanted = wanted_roundings(survey);
  RecoveredRecipe result = recipe_for(survey, wanted);
  const auto model = float_model.float_copy();
  prepare(*model, result.recipe);

  std::vector<Fit> fits = candidates();
  Contests contests;
  std::set<const exporting::Rounding*> entered;
  for (const Site* site : model->sites()) {
    const auto found = wanted.find(site->name);
    const exporting::Rounding* rounding = found == wanted.end() ? nullptr : found->second;
    if (rounding == nullptr || site->is_constant() || !site->quantizer ||
        !can_be_ranked(site->quantizer->spec()) || !rounding->scale.defined() ||
        rounding->scale.numel() != 1 || !entered.insert(rounding).second) {
      continue;
    }
    contests.by_site.try_emplace(site, site->quantizer->spec(), rounding->scale.item<double>(), fits);
  }
  if (contests.by_site.empty()) {
    fail("recover_recipe: '{}' has no fixed scale on an activation of '{}', so there is no observer to find.",
         path.string(), float_model.files().front().string());
  }
  const c10::NoGradGuard no_gradients;
  for (int64_t done = 0; const std::optional<Batch> batch = data();) {
    model->observe(*batch);
    if (progress) progress("calibrating", ++done, 0);
  }
  std::erase_if(contests.by_site, [](const auto& entry) { return !entry.second.has_data; });
  if (contests.by_site.empty()) fail("recover_recipe: the data holds no sample.");

  // In the model's order, so that the sums do not depend on addresses.
  for (const Site* site : model->sites()) {
    if (!contests.by_site.contains(site)) continue;
    for (size_t i = 0; i < fits.size(); ++i)
      fits[i].error +=
          contests.by_site.at(site).error(i, fits[i]) / static_cast<double>(contests.by_site.size());
  }
  std::ranges::stable_sort(fits, {}, &Fit::error);
  adopt(fits.front(), result.recipe);
  result.observers = std::move(fits);
  return result;
}

}  // namespace wrapq
