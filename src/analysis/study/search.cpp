// The losses of parts add up, near enough to choose by. Each choice is then checked on other data.
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "analysis/study/judge.h"
#include "core/block_specs.h"
#include "core/patterns.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

constexpr size_t kMostParts = 64;
constexpr int kMostChecks = 4;
/// Each bit more leaves a quarter of the loss. Not all of it is the weights', so no more than this is counted
/// on.
constexpr double kLossLeftByInt8 = 0.05;

/// For normal weights, the squared peak of a group falls by about this much when the group is halved.
constexpr double kLossLeftByHalfGroups = 0.8;
constexpr int64_t kSmallestGroup = 16;

enum class Level : std::uint8_t { given, half_groups, quarter_groups, int8, unrounded };
constexpr std::array kLevelNames{"given", "half groups", "quarter groups", "int8", "float"};

/// What a weight of under 8 bits gets at a level between its own and float. Block formats keep their groups.
std::optional<Spec> spec_at(Level level, Spec spec) {
  if (level == Level::int8) return Spec{"int8"};
  spec.group_size >>= std::to_underlying(level);
  const bool fits =
      spec.group_size >= kSmallestGroup && std::has_single_bit(static_cast<uint64_t>(spec.group_size));
  return fits && !is_block_format(spec) && !spec.power_of_two ? std::optional(spec) : std::nullopt;
}

/// One part's step up to a level.
struct Raise {
  size_t part;
  Level level;
  double gain;
  int64_t bytes;
};

/// Every other sample, so that sorted data leaves the halves alike.
std::vector<Batch> half_of(const Subject::Candidate& candidate, size_t first) {
  const std::vector<Batch> all = samples_in(*candidate.model, candidate.data);
  if (all.size() < 2)
    fail("search: it chooses on half of the data and checks on the rest, so it needs two samples or more.");
  std::vector<Batch> half;
  for (size_t i = first; i < all.size(); i += 2) half.push_back(all[i]);
  return half;
}

class Search {
 public:
  Search(const Subject& subject, const Recipe& recipe, const SearchOptions& options)
      : subject_(subject), recipe_(recipe), options_(options), base_(subject.quantize(recipe)) {
    Model& model = *base_.model;
    parts_ = options.parts.empty() ? own_parts(model, 1.0 / kMostParts, kMostParts)
                                   : parts_for(model, {options.parts});
    const Judge judge(model, half_of(base_, 0),
                      options.metric ? std::vector{*options.metric} : std::vector<Metric>(),
                      options.progress);
    metric_ = judge.metric();
    const Trial whole = judge.measure(whole_of(model, ""));
    bytes_ = whole.bytes;
    loss_ = std::max(whole.scores.front().loss, 0.0);
    list_raises(judge);
  }

  SearchResult run() {
    if (options_.max_bytes) return checked(within(*options_.max_bytes));
    // A forecast that proved too low is corrected by as much, and the next choice goes further.
    double correction = 1;
    for (size_t taken = 0, round = 1;; ++round) {
      while (taken < raises_.size() && forecast(taken) * correction > *options_.max_loss) ++taken;
      SearchResult result = checked({raises_.begin(), raises_.begin() + static_cast<int64_t>(taken)});
      if (result.meets_goal || round == kMostChecks || (taken == raises_.size() && taken > 0)) return result;
      correction =
          std::max(correction, result.checked.scores.front().loss / std::max(forecast(taken), 1e-12)) * 1.1;
      taken = std::min(taken + 1, raises_.size());
    }
  }

 private:
  void list_raises(const Judge& judge) {
    Model& model = *base_.model;
    // A count of agreements is too coarse to tell parts apart, so the noise shares out the loss then.
    const std::vector<Trial> trials = judge.rank(parts_, std::max<size_t>(parts_.size() / 4, 8));
    const bool by_noise =
        std::ranges::any_of(trials, [](const Trial& trial) { return !(trial.scores.front().loss > 0); });
    std::vector<double> weights;
    for (const Trial& trial : trials) {
      const double weight = by_noise ? std::pow(10, -trial.sqnr_db / 10) : trial.scores.front().loss;
      weights.push_back(std::isnan(weight) ? 0 : std::min(weight, 1e6));
    }
    const double total = std::max(std::accumulate(weights.begin(), weights.end(), 0.0), 1e-300);
    const int64_t float_bytes = weight_bytes(model, {});
    for (size_t i = 0; i < parts_.size(); ++i) {
      const double share = weights[i] / total;
      double left = share;
      int64_t added = 0;
      for (const Level level : {Level::half_groups, Level::quarter_groups, Level::int8}) {
        const int64_t step = bytes_added_at(level, parts_[i]) - added;
        if (step <= 0) continue;
        const double next = level == Level::int8 ? share * kLossLeftByInt8 : left * kLossLeftByHalfGroups;
        raises_.push_back({i, level, left - next, step});
        left = next;
        added += step;
      }
      raises_.push_back({i, Level::unrounded, left, float_bytes - trials[i].bytes - added});
    }
    std::ranges::stable_sort(raises_, std::greater(), [](const Raise& raise) {
      return raise.gain / static_cast<double>(std::max<int64_t>(raise.bytes, 1));
    });
  }

  std::vector<const Layer*> coarse_layers(const Part& part) const {
    std::vector<const Layer*> layers;
    for (const Layer* layer : base_.model->layers()) {
      const auto& quantizer = layer->weight_site.quantizer;
      if (std::ranges::find(part.quantizers, quantizer) != part.quantizers.end() &&
          Format::named(quantizer->spec().format).bits < 8)
        layers.push_back(layer);
    }
    return layers;
  }

  int64_t bytes_added_at(Level level, const Part& part) const {
    Model& model = *base_.model;
    int64_t added = 0;
    for (const Layer* layer : coarse_layers(part)) {
      const Spec& spec = layer->weight_site.quantizer->spec();
      if (!spec_at(level, spec)) continue;
      const int64_t saved = weight_bytes(model, {}) - weight_bytes(model, {layer->weight_site.quantizer});
      const int64_t now = static_cast<int64_t>(layer->weight.nbytes()) - saved;
      const int64_t of_scales = now - layer->weight.numel() * Format::named(spec.format).bits / 8;
      added += level == Level::int8 ? layer->weight.numel() + 4 * layer->weight.size(0) - now
                                    : (of_scales << std::to_underlying(level)) - of_scales;
    }
    return added;
  }

  double forecast(size_t taken) const {
    double left = 1;
    for (size_t i = 0; i < taken; ++i) left -= raises_[i].gain;
    return loss_ * std::max(left, 0.0);
  }

  std::vector<Raise> within(int64_t most) const {
    if (bytes_ > most)
      fail("search: under this recipe the weights alone take {} bytes, which is over {}.", bytes_, most);
    std::vector<Raise> chosen;
    std::vector<bool> was_passed_over(parts_.size());
    int64_t bytes = bytes_;
    for (const Raise& raise : raises_) {
      was_passed_over[raise.part] = was_passed_over[raise.part] || bytes + raise.bytes > most;
      if (was_passed_over[raise.part]) continue;
      bytes += raise.bytes;
      chosen.push_back(raise);
    }
    return chosen;
  }

  SearchResult checked(const std::vector<Raise>& raises) const {
    std::vector<Level> levels(parts_.size());
    for (const Raise& raise : raises) levels[raise.part] = std::max(levels[raise.part], raise.level);
    SearchResult result{recipe_};
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (levels[i] == Level::given) continue;
      result.raised.emplace_back(parts_[i].name, kLevelNames.at(std::to_underlying(levels[i])));
      if (levels[i] == Level::unrounded) {
        result.recipe.skip.push_back(parts_[i].pattern);
        continue;
      }
      for (const Layer* layer : coarse_layers(parts_[i])) {
        if (const std::optional<Spec> spec = spec_at(levels[i], layer->weight_site.quantizer->spec()))
          result.recipe.overrides.emplace_back(pattern_for_name(layer->weight_site.name), *spec);
      }
    }
    const Subject::Candidate candidate = raises.empty() ? base_ : subject_.quantize(result.recipe);
    const Judge judge(*candidate.model, half_of(candidate, 1), {metric_}, options_.progress);
    result.checked = judge.measure(whole_of(*candidate.model, "the mix"));
    result.meets_goal = options_.max_bytes ? result.checked.bytes <= *options_.max_bytes
                                           : result.checked.scores.front().loss <= *options_.max_loss;
    return result;
  }

  const Subject& subject_;
  const Recipe& recipe_;
  const SearchOptions& options_;
  Subject::Candidate base_;
  std::vector<Part> parts_;
  Metric metric_;
  /// Of the given recipe.
  int64_t bytes_ = 0;
  double loss_ = 0;
  /// From the most gain for a byte on. Gains are shares of `loss_`.
  std::vector<Raise> raises_;
};

}  // namespace

SearchResult search(const Subject& subject, const Recipe& recipe, const SearchOptions& options) {
  if (options.max_loss.has_value() == options.max_bytes.has_value())
    fail("search: give either the most loss or the most bytes.");
  if (options.max_loss && !(*options.max_loss >= 0))
    fail("search: max_loss is at least 0, not {}.", *options.max_loss);
  const c10::NoGradGuard no_gradients;
  return Search(subject, recipe, options).run();
}

std::string SearchResult::to_string() const {
  std::vector<std::string> changes;
  for (const auto& [part, level] : raised) changes.push_back(fmt::format("{} in {}", part, level));
  const Score& score = checked.scores.front();
  return fmt::format(
      "Search: the goal is {}met, with {}.\nOn {} samples kept aside it loses {:.2g} ± {:.2g} in {}, and its "
      "weights take {:.1f} MB.",
      meets_goal ? "" : "NOT ",
      changes.empty() ? "the recipe as it is" : fmt::format("{}", fmt::join(changes, ", ")), checked.samples,
      score.loss, score.margin, score.metric, static_cast<double>(checked.bytes) / 1e6);
}

}  // namespace wrapq
