#include "onnx/file/sessions.h"

#include <algorithm>
#include <set>

#include "core/threads.h"
#include "onnx/file/marking.h"
#include "onnx/lower.h"
#include "onnx/simplify.h"
#include "onnx/tidy.h"
#include "onnx/writer.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

/// Steps read every layer's input, also one that stays in float.
bool can_be_watched(const Place& place) { return place.site->quantizer || place.site->role == Role::input; }

/// The places to show a run to. Without a tap, a quantizer sees a value once, however many share it.
std::vector<const Place*> watching_places(const Parts& parts) {
  std::vector<const Place*> places;
  std::set<std::pair<const Quantizer*, Name>> seen;
  for (const Place& place : parts.places) {
    const Site& site = *place.site;
    const bool watches = Tap::current() != nullptr
                             ? can_be_watched(place)
                             : site.observes() && seen.emplace(site.quantizer.get(), place.value).second;
    if (watches) places.push_back(&place);
  }
  return places;
}

/// The float graph is the file's own, so what steps moved into the weights before a site is done here.
Tensor as_steps_left_it(const Parts& parts, const Place& place, const Tensor& x) {
  const auto found = parts.scaled_like.find(place.value);
  if (found == parts.scaled_like.end() || found->second->output_transform.empty()) return x;
  const int64_t axis = found->second->kind == Layer::Kind::convolution ? 1 : -1;
  return apply_transform(found->second->output_transform, x.movedim(axis, -1)).movedim(-1, axis);
}

void show(const Parts& parts, const Place& place, const Tensor& value) {
  const Tensor x = apply_transform(place.site->transform, as_steps_left_it(parts, place, value));
  if (place.site->pass(x).is_same(x)) return;
  fail("a tap on an ONNX file can only watch, and this one changes '{}'.", place.site->name);
}

Tensor real_tokens(const TensorMap& feeds) {
  const auto mask = feeds.find("attention_mask");
  return mask != feeds.end() && mask->second.dim() == 2 ? mask->second.ne(0) : Tensor();
}

}  // namespace

std::shared_ptr<const Sessions::Tapped> Sessions::tapped(const Parts* parts,
                                                         const std::vector<const Place*>& watching) {
  const std::lock_guard lock(opening_);
  const auto is_shown = [&](const Place* place) { return tapped_->wanted.contains(place->value); };
  if (tapped_ && std::ranges::all_of(watching, is_shown)) return tapped_;
  tapped_.reset();
  Tapped made;
  if (parts != nullptr) {
    for (const Place& place : parts->places) {
      if (can_be_watched(place)) made.wanted[place.value] = place.type;
    }
  }
  Graph graph = source_;
  made.outlets = add_outlets(graph, made.wanted);
  if (parts != nullptr) simplify_for_runtime(graph);
  tidy(graph);
  made.session = runtime_->open(encode_model(graph, /*optimize=*/true));
  return tapped_ = std::make_shared<const Tapped>(std::move(made));
}

std::vector<Tensor> Sessions::run_float(const Parts* parts, const TensorMap& feeds,
                                        const std::vector<Name>& outputs) {
  std::vector<const Place*> watching =
      parts != nullptr ? watching_places(*parts) : std::vector<const Place*>();
  const auto opened = tapped(parts, watching);
  std::erase_if(watching, [&](const Place* place) { return !opened->outlets.contains(place->value); });
  std::vector<Name> fetched = outputs;
  std::unordered_map<Name, size_t> positions;
  for (const Place* place : watching) {
    const Outlet& outlet = opened->outlets.at(place->value);
    if (!positions.try_emplace(place->value, fetched.size()).second) continue;
    fetched.push_back(outlet.values);
    if (!outlet.shapes.empty()) fetched.push_back(outlet.shapes);
  }
  if (fetched.empty()) return {};
  if (!watching.empty()) rest_threads();
  std::vector<Tensor> values = opened->session->run(feeds, fetched);

  const PaddingScope padding(real_tokens(feeds));
  for (const Place* place : watching) {
    const size_t position = positions.at(place->value);
    const bool has_shapes = !opened->outlets.at(place->value).shapes.empty();
    for (const Tensor& x :
         Outlet::tensors(values.at(position), has_shapes ? values.at(position + 1) : Tensor()))
      show(*parts, *place, x);
  }
  values.resize(outputs.size());
  return values;
}

std::vector<Tensor> Sessions::run_rounded(const Parts& parts, const Recipe& recipe, const TensorMap& feeds,
                                          const std::vector<Name>& outputs) {
  std::vector<int64_t> revisions;
  for (const Site* site : parts.sites) revisions.push_back(site->rounds() ? site->quantizer->revision() : 0);
  std::unique_lock lock(opening_);
  if (!rounded_ || revisions != rounded_revisions_) {
    rounded_.reset();
    const Target& target = Target::named(recipe.target);
    Graph graph = marked_file(parts, target);
    std::vector<const Layer*> layers;
    for (const FileLayer& found : parts.layers) layers.push_back(&found.layer);
    lower(graph, layers, recipe);
    tidy(graph);
    rounded_ = runtime_->open(encode_model(graph, /*optimize=*/target.requantizes));
    rounded_revisions_ = std::move(revisions);
  }
  const auto session = rounded_;
  lock.unlock();
  return session->run(feeds, outputs);
}

}  // namespace wrapq::exporting
