// The quantizers that a target's kernels need in a graph, beyond those of the recipe.
#include <algorithm>

#include "onnx/file/parts.h"

namespace wrapq::exporting {
namespace {

class TargetPlacement {
 public:
  TargetPlacement(Parts& parts, const SiteFilter& is_skipped) : parts_(parts), is_skipped_(is_skipped) {}

  /// A tensor that every reader rounds for itself would otherwise be rounded twice.
  void drop_repeats() const {
    for (const Place& place : parts_.places) {
      const auto& readers = parts_.index.readers(place.value);
      const bool all_round = std::ranges::all_of(readers, [&](const Node* node) {
        const FileLayer* reader = parts_.layer_at(node);
        return reader != nullptr && reader->layer.input_site.quantizer;
      });
      if (!place.input && !place.site->overridden && all_round) place.site->quantizer.reset();
    }
  }

  void round_convolution_outputs() const {
    for (const Place& place : parts_.places) {
      const FileLayer* found = parts_.layer_at(place.node);
      if (found == nullptr || place.site != &found->layer.output_site ||
          !is_integer_convolution(found->layer))
        continue;
      const Spec& spec = found->layer.input_site.quantizer->spec();
      round_like(*place.site, next_convolutions_quantizer(place.value), spec);
    }
  }

  /// Between two integer convolutions, a sum in float would cost more than either.
  void round_residual_sums() const {
    for (const Residual& residual : parts_.residuals) {
      const auto next = next_convolutions_quantizer(residual.sum->value);
      const auto is_ready = [&](const Place* term) { return is_rounded(term->value); };
      const auto can_be = [&](const Place* term) {
        return !is_skipped_(*term->site) && (is_ready(term) || next_convolutions_quantizer(term->value));
      };
      if (!next || is_skipped_(*residual.sum->site) || std::ranges::none_of(residual.terms, is_ready) ||
          !std::ranges::all_of(residual.terms, can_be)) {
        continue;
      }
      for (const Place* term : residual.terms) {
        if (!is_ready(term)) round_like(*term->site, next_convolutions_quantizer(term->value), next->spec());
      }
      round_like(*residual.sum->site, next, next->spec());
    }
  }

  /// The sum can then join the convolution that makes its other term.
  void round_skip_inputs() const {
    std::unordered_map<Name, int> depths;
    for (const Node* node : parts_.index.nodes) {
      int depth = 0;
      for (const Name& input : node->input()) depth = std::max(depth, depths[input]);
      for (const Name& output : node->output()) depths[output] = depth + (parts_.layer_at(node) ? 1 : 0);
    }
    for (const Residual& residual : parts_.residuals) {
      const auto rank = [&](const Place* term) {
        return rounded_convolution_making(term->value) ? depths[term->value] : -1;
      };
      const auto [skip, branch] =
          std::minmax(residual.terms[0], residual.terms[1],
                      [&](const Place* a, const Place* b) { return rank(a) < rank(b); });
      const Layer* convolution = rounded_convolution_making(branch->value);
      if (convolution == nullptr || is_rounded(skip->value)) continue;
      round_like(*skip->site, next_convolutions_quantizer(skip->value),
                 convolution->input_site.quantizer->spec());
    }
  }

 private:
  static bool is_integer_convolution(const Layer& layer) {
    return layer.kind == Layer::Kind::convolution && layer.has_integer_operands();
  }

  const Layer* rounded_convolution_making(const Name& value) const {
    const FileLayer* found = parts_.layer_making(value);
    const bool fits = found != nullptr && found->layer.kind == Layer::Kind::convolution &&
                      found->layer.input_site.quantizer && found->layer.weight_site.quantizer;
    return fits ? &found->layer : nullptr;
  }

  bool is_rounded(const Name& value) const {
    const Place* place = parts_.place_of(value);
    return place != nullptr && place->site->quantizer;
  }

  /// That of an integer convolution which reads `value`, or its maxima.
  std::shared_ptr<Quantizer> next_convolutions_quantizer(const Name& value) const {
    for (const Node* node : parts_.index.readers(value)) {
      const FileLayer* reader = parts_.layer_at(node);
      if (reader != nullptr && is_integer_convolution(reader->layer))
        return reader->layer.input_site.quantizer;
      if (!is_op(node, {"MaxPool"})) continue;
      if (auto found = next_convolutions_quantizer(node->output(0))) return found;
    }
    return nullptr;
  }

  /// Gives the site `shared`, or else a quantizer of its own, unless the recipe wants otherwise.
  void round_like(Site& site, const std::shared_ptr<Quantizer>& shared, const Spec& spec) const {
    if (is_skipped_(site) || site.overridden ||
        (site.quantizer && site.quantizer->spec().format != spec.format))
      return;
    if (shared && shared->spec().format == spec.format) {
      site.quantizer = shared;
      shared->aliases.push_back(site.name);
    } else if (!site.quantizer) {
      site.quantizer = std::make_shared<Quantizer>(site.name, spec);
    }
  }

  Parts& parts_;
  const SiteFilter& is_skipped_;
};

}  // namespace

void place_for_target(Parts& parts, const Target& target, const SiteFilter& is_skipped) {
  const TargetPlacement placement(parts, is_skipped);
  placement.drop_repeats();
  if (target.integer_convolution_output) {
    placement.round_convolution_outputs();
    placement.round_residual_sums();
  }
  if (target.rounds_skip_inputs) placement.round_skip_inputs();
}

}  // namespace wrapq::exporting
