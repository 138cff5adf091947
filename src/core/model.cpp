#include "wrapq/core/model.h"

#include <ATen/ops/cat.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "core/rows.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// Keeps what groups read, from one of them on, for as many as fit in a budget.
class InputCapture : public Tap {
 public:
  InputCapture(const std::vector<Group>& groups, size_t first, int64_t budget, const Stream& stream)
      : end(groups.size()), first_(first), budget_(budget), stream_(stream) {
    for (size_t i = first; i < groups.size(); ++i) {
      indices_[&groups[i].layers.front()->input_site] = i;
      readers_[i] = groups[i].layers.front();
    }
  }

  Tensor visit(const Site& site, const Tensor& x) override {
    const auto found = indices_.find(&site);
    if (found == indices_.end() || found->second >= end || x.numel() == 0) return x;
    const Layer& reader = *readers_.at(found->second);
    const Tensor rows =
        input_rows(reader, x, reader.kind == Layer::Kind::linear ? stream_.most_rows : stream_.most_patches);
    if (!rows.defined()) return x;
    Tensor& kept = inputs[found->second];
    kept = kept.defined() ? at::cat({kept, rows}) : rows;
    budget_ -= static_cast<int64_t>(rows.nbytes());
    while (budget_ < 0 && inputs.rbegin()->first > first_) {
      end = inputs.rbegin()->first;
      budget_ += static_cast<int64_t>(inputs.rbegin()->second.nbytes());
      inputs.erase(end);
      if (inputs.empty()) break;
    }
    return x;
  }

  std::map<size_t, Tensor> inputs;
  /// Groups from here on were dropped.
  size_t end;

 private:
  size_t first_;
  int64_t budget_;
  const Stream& stream_;
  std::map<const Site*, size_t> indices_;
  std::map<size_t, const Layer*> readers_;
};

/// Counts the rows that each layer reads.
class InputRowCounter : public Tap {
 public:
  Tensor visit(const Site& site, const Tensor& x) override {
    if (site.role == Role::input && x.numel() > 0 && x.dim() > 0)
      counts.push_back(x.numel() / x.size(site.channel_axis));
    return x;
  }

  std::vector<int64_t> counts;
};

/// What conditioning changes in a layer.
struct Conditioned {
  /// Trades places with what the layer holds.
  void swap() {
    std::swap(site_transform, layer->input_site.transform);
    std::swap(input_transform, layer->input_transform);
    std::swap(bias_offset, layer->bias_offset);
  }

  Layer* layer;
  Transform site_transform = layer->input_site.transform;
  Transform input_transform = layer->input_transform;
  Tensor bias_offset = layer->bias_offset;
};

/// For a model that knows no finer cut: runs all of it, and keeps the inputs of the next few groups.
class WholeModelStream : public Stream {
 public:
  WholeModelStream(Model& model, Batch batch) : model_(model), batch_(std::move(batch)) {
    for (Layer* layer : model.layers()) at_start_.push_back({layer});
  }

  Tensor input(size_t group, int64_t budget) override {
    if (group >= end_) {
      InputCapture capture(model_.groups(), group, budget, *this);
      // The model runs as it was, so that no input depends on when it is captured, as after resuming.
      const auto swap_all = [this] { std::ranges::for_each(at_start_, &Conditioned::swap); };
      swap_all();
      const auto swap_back = c10::make_scope_exit(swap_all);
      const DisabledScope unobserved(quantizers(model_));
      model_.run(copy_of(batch_));
      inputs_ = std::move(capture.inputs);
      end_ = capture.end;
    }
    Tensor rows = inputs_[group];
    if (rows.defined() && static_cast<int64_t>(rows.nbytes()) > budget) {
      inputs_.clear();
      end_ = 0;
    }
    return rows;
  }

  void advance(size_t group) override { inputs_.erase(group); }
  void finish() override { model_.observe(copy_of(batch_)); }

 private:
  Model& model_;
  Batch batch_;
  std::vector<Conditioned> at_start_;
  std::map<size_t, Tensor> inputs_;
  size_t end_ = 0;
};

/// Whether the layer is a convolution that multiplies each patch by one matrix, with a scale a row at most.
bool is_one_product(const Layer& layer) {
  if (layer.kind != Layer::Kind::convolution || layer.window.groups != 1 || !layer.weight_site.quantizer)
    return false;
  const Spec& spec = layer.weight_site.quantizer->spec();
  return spec.granularity == Granularity::tensor || spec.axis == 0;
}

}  // namespace

std::vector<Tensor> Model::run_unrounded(const Batch& batch) {
  const DisabledScope disabled(quantizers(*this));
  return run(batch);
}

std::vector<Group> Model::groups() {
  std::map<const void*, int> uses;
  for (const Layer* layer : layers()) ++uses[layer->weight_site.quantizer.get()];
  uses.erase(nullptr);
  std::map<const Site*, size_t> indices;
  std::vector<Group> result;
  for (Layer* layer : layers()) {
    if (is_one_product(*layer)) result.push_back({.layers = {layer}});
    if (layer->kind != Layer::Kind::linear) continue;
    const Site* tensor = layer->input_site.leader != nullptr ? layer->input_site.leader : &layer->input_site;
    const auto [entry, is_new] = indices.try_emplace(tensor, result.size());
    if (is_new) result.emplace_back();
    result[entry->second].layers.push_back(layer);
  }
  // Shared codes cannot follow the input of one of their readers.
  std::erase_if(result, [&](const Group& group) {
    return std::ranges::any_of(
        group.layers, [&](const Layer* layer) { return uses[layer->weight_site.quantizer.get()] > 1; });
  });
  for (Group& group : result) {
    group.divides_freely = group.layers.front()->follows_gain;
    group.centres_freely = group.layers.front()->follows_shift;
  }
  return result;
}

StepLimits Model::step_limits(const Batch& sample) {
  if (is_sequential()) return {};
  // It runs only as a whole, so the inputs of all layers are kept at once, for as few runs as will do.
  constexpr int64_t kRowsWanted = 4096;
  constexpr int64_t kFewestSamples = 16;
  InputRowCounter counter;
  observe(copy_of(sample));
  std::ranges::sort(counter.counts);
  const int64_t typical = counter.counts.empty() ? 1 : counter.counts[counter.counts.size() / 2];
  StepLimits limits{.samples = std::max(kFewestSamples, kRowsWanted / typical), .rows = kRowsWanted * 9 / 8};
  limits.bytes = 1'400'000'000;
  for (const Layer* layer : layers()) limits.bytes += static_cast<int64_t>(layer->weight.nbytes());
  return limits;
}

std::unique_ptr<Stream> Model::open(const Batch& batch, at::Device /*device*/) {
  return std::make_unique<WholeModelStream>(*this, batch);
}

Batch copy_of(const Batch& batch) {
  Batch copy = batch;
  for (Tensor& tensor : copy.args) tensor = tensor.defined() ? tensor.detach().clone() : tensor;
  for (auto& [name, tensor] : copy.kwargs) tensor = tensor.defined() ? tensor.detach().clone() : tensor;
  return copy;
}

void Preparation::add_note(StepNote note, size_t first) {
  const auto earlier = std::ranges::find_if(notes | std::views::drop(first), [&](const StepNote& other) {
    return other.place == note.place && other.step == note.step;
  });
  (earlier != notes.end() ? *earlier : notes.emplace_back()) = std::move(note);
}

}  // namespace wrapq
