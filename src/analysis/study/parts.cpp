#include "analysis/study/parts.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/block_specs.h"
#include "core/patterns.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// A module, and the names of the layers in it.
struct Branch {
  std::string path;
  std::vector<std::string> layers;
};

/// Its children, past any that is the only one. Empty if it is a layer itself.
std::vector<Branch> children_of(const Branch& branch) {
  std::vector<Branch> children;
  for (const std::string& name : branch.layers) {
    if (name == branch.path) return {};
    const std::string path = name.substr(0, name.find('.', branch.path.size() + 1));
    const auto found = std::ranges::find(children, path, &Branch::path);
    (found != children.end() ? *found : children.emplace_back(path)).layers.push_back(name);
  }
  return children.size() == 1 && branch.layers.size() > 1 ? children_of(children.front()) : children;
}

int64_t stored_bytes(const Quantizer& quantizer) {
  const Spec& spec = quantizer.spec();
  const int64_t of_scale = is_block_format(spec) || spec.fp8_scale  ? 1
                           : spec.granularity == Granularity::group ? 2
                                                                    : 4;
  return static_cast<int64_t>(quantizer.packed_codes().nbytes()) + of_scale * quantizer.scale().numel();
}

}  // namespace

std::vector<Part> parts_matching(Model& model, const PartPatterns& patterns) {
  const std::vector<Site*> sites = model.sites();
  std::vector<Part> parts;
  for (const auto& [name, pattern] : patterns) {
    Part& part = parts.emplace_back(name, pattern);
    for (const Site* site : sites) {
      if (site->rounds() && pattern_covers(pattern, *site) &&
          std::ranges::find(part.quantizers, site->quantizer) == part.quantizers.end()) {
        part.quantizers.push_back(site->quantizer);
      }
    }
  }
  return parts;
}

std::vector<Part> own_parts(Model& model, double largest_share, size_t most) {
  std::vector<Branch> branches(1);
  for (const Layer* layer : model.layers()) {
    if (layer->weight_site.rounds() || layer->input_site.rounds())
      branches.front().layers.push_back(layer->name);
  }
  const double largest = largest_share * static_cast<double>(branches.front().layers.size());
  for (std::set<std::string> whole;;) {
    const auto size = [&](const Branch& branch) {
      return whole.contains(branch.path) ? 0 : branch.layers.size();
    };
    const auto next = std::ranges::max_element(branches, {}, size);
    if (static_cast<double>(size(*next)) <= largest) break;
    const std::vector<Branch> children = children_of(*next);
    // A list of blocks is cut however long it is.
    const bool is_too_many = branches.size() + children.size() > most + 1 &&
                             size(*next) * 2 < static_cast<size_t>(largest / largest_share);
    if (children.empty() || is_too_many) {
      whole.insert(next->path);
    } else {
      branches.insert(branches.erase(next), children.begin(), children.end());
    }
  }
  PartPatterns patterns;
  for (const Branch& branch : branches)
    patterns.emplace_back(branch.path.empty() ? "model" : branch.path,
                          branch.path.empty() ? "*" : pattern_for_name(branch.path));
  return parts_matching(model, patterns);
}

std::vector<Part> parts_for(Model& model, const StudyOptions& options) {
  constexpr size_t kMostOwnParts = 24;
  std::vector<Part> parts =
      options.parts.empty() ? own_parts(model, 0.25, kMostOwnParts) : parts_matching(model, options.parts);
  for (const Part& part : parts) {
    if (!part.quantizers.empty()) continue;
    std::vector<std::string> names;
    for (const auto& quantizer : quantizers(model)) names.push_back(quantizer->name());
    if (names.empty()) fail("study: the recipe rounds nothing in this model.");
    fail("study: the pattern '{}' of the part '{}' matches no quantizer. The nearest are {}.", part.pattern,
         part.name, nearest_names(part.pattern, names));
  }
  if (!options.single_quantizers) return parts;
  std::vector<Part> singles;
  std::set<const Quantizer*> seen;
  for (const Part& part : parts) {
    for (const auto& quantizer : part.quantizers) {
      if (seen.insert(quantizer.get()).second)
        singles.push_back({quantizer->name(), pattern_for_name(quantizer->name()), {quantizer}});
    }
  }
  return singles;
}

int64_t weight_bytes(Model& model, const Quantizers& rounded) {
  const std::set<std::shared_ptr<Quantizer>> chosen(rounded.begin(), rounded.end());
  std::map<const void*, int64_t> stored;
  for (const Layer* layer : model.layers()) {
    const auto& quantizer = layer->weight_site.quantizer;
    if (quantizer && quantizer->has_codes() && chosen.contains(quantizer)) {
      stored[quantizer.get()] = stored_bytes(*quantizer);
    } else {
      stored[layer->weight.unsafeGetTensorImpl()] = static_cast<int64_t>(layer->weight.nbytes());
    }
  }
  int64_t total = 0;
  for (const auto& entry : stored) total += entry.second;
  return total;
}

}  // namespace wrapq
