#include "core/fitting.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "core/digest.h"
#include "core/holding_out.h"
#include "core/journal.h"
#include "core/names.h"
#include "core/samples.h"
#include "core/stages.h"
#include "core/untying.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace wrapq {
namespace {

std::vector<int64_t> gather_numbers(Peers& peers, int64_t own) {
  std::vector<int64_t> numbers;
  for (const TensorMap& theirs : peers.gather({{"number", at::scalar_tensor(own, at::kLong)}})) {
    numbers.push_back(theirs.at("number").item<int64_t>());
  }
  return numbers;
}

bool has_quantizer(const Group& group) {
  return std::ranges::any_of(group.layers, [](const Layer* layer) {
    return layer->input_site.quantizer || layer->weight_site.quantizer;
  });
}

std::vector<Site*> sites_of(const Group& group) {
  std::vector<Site*> sites;
  for (Layer* layer : group.layers) sites.insert(sites.end(), {&layer->input_site, &layer->weight_site});
  return sites;
}

Tensor joined_weight(const Group& group, at::Device device) {
  std::vector<Tensor> weights;
  for (const Layer* layer : group.layers) weights.push_back(layer->float_weight(device).detach().flatten(1));
  return at::cat(weights);
}

/// Divisions stay at the inputs while streams are under way, and move to where they cost nothing at the end.
void fold_divisions(const std::vector<Group>& groups) {
  for (const Group& group : groups) {
    const Transform& transform = group.layers.front()->input_site.transform;
    if (!group.fold || transform.empty() || transform.front().kind != ChannelOp::Kind::divide) continue;
    group.fold(transform.front().values);
    for (Layer* layer : group.layers) layer->input_site.transform.erase(layer->input_site.transform.begin());
  }
}

/// Codes that stay are scattered among freed buffers, whose pages glibc would keep. Getting pages back takes
/// time, so small layers share one release.
class FreePages {
 public:
  void release_after(const Group& group) {
    constexpr int64_t kWeightsBetweenReleases = 1 << 21;
    for (const Layer* layer : group.layers) weights_ += layer->weight.numel();
    if (weights_ < kWeightsBetweenReleases) return;
    weights_ = 0;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }

 private:
  int64_t weights_ = 0;
};

std::vector<Batch> spread_selection(const std::vector<Batch>& samples, int64_t most) {
  const int64_t count = std::min(std::ssize(samples), most);
  std::vector<Batch> chosen;
  for (int64_t i = 0; i < count; ++i) chosen.push_back(samples[i * std::ssize(samples) / count]);
  return chosen;
}

/// Steps show single samples, in an order of their own, which leaves the extremes as they would be.
bool only_extremes_of_inputs_are_observed(Model& model, const std::vector<Group>& groups) {
  std::set<const Site*> inputs;
  for (const Group& group : groups) {
    for (const Layer* layer : group.layers) inputs.insert(&layer->input_site);
  }
  return std::ranges::all_of(observing_sites(model), [&](const Site* site) {
    return inputs.contains(site) && site->quantizer->spec().observer == "minmax";
  });
}

std::vector<Tensor> transform_values(Model& model) {
  std::vector<Tensor> values;
  for (const Site* site : model.sites()) {
    for (const ChannelOp& op : site->transform) values.push_back(op.values);
  }
  for (const Layer* layer : model.layers()) {
    for (const ChannelOp& op : layer->output_transform) values.push_back(op.values);
  }
  return values;
}

bool same_conditioning(const Conditioning& a, const Conditioning& b) {
  return a.centre.is_same(b.centre) && a.factor.is_same(b.factor) && a.mix.is_same(b.mix);
}

}  // namespace

Fitting::Fitting(Model& model, const std::vector<Batch>& batches, bool shared, Peers& peers,
                 at::Device device, const Progress& progress)
    : fit_{.model = model, .peers = peers, .device = device}, progress_(progress) {
  for (const std::string& name : model.preparation()->recipe.steps) steps_.push_back(make_step(name));
  std::ranges::stable_sort(steps_, {}, [](const auto& step) { return step->phase(); });

  std::vector<Batch> samples;
  for (size_t index = 0; index < batches.size(); ++index) {
    try {
      if (is_empty_batch(batches[index])) continue;
      for (Batch& sample : model.split(batches[index])) samples.push_back(std::move(sample));
    } catch (const Error& error) {
      fail("calibrate: batch {}: {}", index, error.what());
    }
  }
  const size_t given = samples.size();
  samples.resize(std::min(std::ssize(samples), model.preparation()->recipe.step_samples));
  try {
    if (!samples.empty()) limits_ = model.step_limits(samples.front());
  } catch (const Error& error) {
    fail("calibrate: the first batch: {}", error.what());
  }
  samples = spread_selection(samples, limits_.samples);
  observes_ = model.is_sequential() && peers.size() == 1 && samples.size() == given;
  const int64_t count = std::ssize(samples);
  const int64_t most = std::ranges::max(gather_numbers(peers, count));
  if (most == 0) fail("calibrate: every batch is empty.");
  by_rows_ = most < kFewestToHoldOneOut;
  const std::vector<bool> held_out = by_rows_ ? std::vector<bool>(count) : choose_held_out(samples);
  for (int64_t i = 0; i < count; ++i) (held_out[i] ? fit_.held_out : fit_.fitted).push_back(samples[i]);
  if (by_rows_) fit_.held_out = fit_.fitted;
  model.preparation()->held_out = fit_.held_out;
  model.preparation()->held_out_was_fitted = by_rows_;
  if (shared) {
    fit_.fitted = share_of(fit_.fitted, peers);
    fit_.held_out = share_of(fit_.held_out, peers);
  }
}

size_t Fitting::add_written_samples() {
  const int64_t wanted = fit_.model.preparation()->recipe.written_samples;
  const int64_t share = (wanted + fit_.peers.size() - 1) / fit_.peers.size();
  if (share == 0) return 0;
  const std::vector<Batch> written = fit_.model.continuations(fit_.fitted, share, progress_);
  fit_.fitted.insert(fit_.fitted.end(), written.begin(), written.end());
  // Ranges come from the user's data alone.
  observes_ = false;
  const std::vector<int64_t> counts = gather_numbers(fit_.peers, std::ssize(written));
  const int64_t total = std::reduce(counts.begin(), counts.end());
  fit_.note(
      {"write", "model", total > 0,
       total > 0 ? fmt::format("{} more samples", total) : "it needs a known decoder's head, and token ids"});
  return written.size();
}

bool Fitting::needs_two_streams() const {
  // The error of 8-bit integer weights is too small to be worth a second pass.
  const auto is_coarse = [](const Layer* layer) {
    if (!layer->weight_site.quantizer || layer->weight_site.role != Role::weight) return false;
    const Format format = Format::named(layer->weight_site.quantizer->spec().format);
    return !format.is_integer() || format.bits < 8;
  };
  return fit_.model.is_sequential() && std::ranges::any_of(fit_.model.layers(), is_coarse) &&
         std::ranges::any_of(steps_, [](const auto& step) { return step->phase() == Step::Phase::rounding; });
}

int64_t Fitting::journal_key(int64_t data_digest) const {
  Digest digest;
  digest.add(WRAPQ_VERSION);
  digest.add(fit_.model.preparation()->recipe.to_json());
  digest.add(fit_.model.describe());
  for (const int64_t theirs : gather_numbers(fit_.peers, data_digest)) digest.add(std::to_string(theirs));
  for (const Layer* layer : fit_.model.layers()) {
    digest.add(layer->weight);
    digest.add(layer->bias);
  }
  for (const Site* site : fit_.model.sites()) {
    if (site->constant != nullptr) digest.add(*site->constant);
    if (site->quantizer) digest.add(site->quantizer->enabled ? site->name : "");
  }
  return digest.value();
}

void Fitting::condition(GroupFit& fit) const {
  // The best choice of one step depends on the others', so a step goes again if a later one changed anything.
  if (!fit.group().is_linear()) return;
  size_t last_change = 0;
  for (size_t i = 0; i < steps_.size() && steps_[i]->phase() == Step::Phase::conditioning; ++i) {
    const Conditioning before = fit.conditioning;
    steps_[i]->on_group(fit);
    if (!same_conditioning(before, fit.conditioning)) last_change = i;
  }
  for (size_t i = 0; i < last_change; ++i) steps_[i]->on_group(fit);
  fit.settle();
}

void Fitting::fit_group(GroupFit& fit, bool two_streams) const {
  condition(fit);
  for (const auto& step : steps_) {
    if (step->phase() != Step::Phase::conditioning) step->on_group(fit);
  }
  for (Layer* layer : fit.group().layers) {
    const Quantizer* quantizer = layer->weight_site.quantizer.get();
    if (two_streams && quantizer != nullptr && !quantizer->has_codes()) fit.rounded(*layer);
  }
}

void Fitting::run(const std::optional<std::filesystem::path>& journal_folder, int64_t data_digest) {
  Model& model = fit_.model;
  const std::vector<StepNote>& notes = model.preparation()->notes;
  const Journal journal(journal_folder, journal_folder ? journal_key(data_digest) : 0,
                        fit_.peers.rank() == 0);
  const int64_t finished = std::ranges::min(gather_numbers(fit_.peers, journal.finished()));
  const size_t written = add_written_samples();
  untie_harmed_heads(fit_);
  const std::vector<Group> groups = model.groups();
  if (progress_) progress_("running steps", 0, std::ssize(groups));
  if (finished > 0) {
    journal.replay(0, model);
  } else {
    for (const auto& step : steps_) step->begin(fit_);
    journal.record(0, model, model.sites(), model.layers(), 0);
  }
  fit_.expected.clear();
  const auto forget_sensitivities = c10::make_scope_exit([&] {
    for (Layer* layer : model.layers()) layer->sensitivity = {};
  });
  for (const auto& step : steps_) step->survey(fit_, progress_);

  const bool two_streams = needs_two_streams();
  // What passes through the groups is then what the finished model sees, which spares a second pass.
  observes_ = observes_ && !two_streams && only_extremes_of_inputs_are_observed(model, groups);
  Samples samples(model, fit_.fitted, written, by_rows_ ? std::vector<Batch>() : fit_.held_out, by_rows_,
                  two_streams, limits_, fit_.device);
  FreePages free_pages;
  for (size_t index = 0; index < groups.size(); ++index) {
    const Group& group = groups[index];
    const auto stage = static_cast<int64_t>(index) + 1;
    const size_t first_note = notes.size();
    Tensor weight;
    samples.enter(index, group);
    if (stage < finished) {
      // In the order of a first run, so that the streams go on with the very same bits.
      weight = joined_weight(group, fit_.device);
      journal.replay(stage, model);
      weight = absorb_transform(group.layers.front()->input_site.transform, weight);
    } else {
      if (has_quantizer(group)) {
        GroupFit fit(model, group, samples.fitted(), samples.held_out(), fit_.peers, fit_.device);
        if (fit.has_rows()) fit_group(fit, two_streams);
        if (!fit.has_rows())
          fit.note({kUnreachedNote, group.name(), false, "no sample reached it, so it is rounded plainly"});
        weight = fit.weight();
      }
      journal.record(stage, model, sites_of(group), group.layers, first_note);
    }
    samples.leave(weight.defined() ? weight : joined_weight(group, fit_.device), observes_);
    for (Layer* layer : group.layers) layer->sensitivity = {};
    free_pages.release_after(group);
    if (progress_) progress_(stage < finished ? "resuming" : "running steps", stage, std::ssize(groups));
  }
  fold_divisions(groups);
  end_steps();
}

void Fitting::end_steps() {
  const std::vector<Tensor> before = observes_ ? transform_values(fit_.model) : std::vector<Tensor>();
  for (const auto& step : steps_) step->end(fit_);
  if (!observes_) return;
  const auto watching = observing_sites(fit_.model);
  observes_ = std::ranges::equal(before, transform_values(fit_.model), &Tensor::is_same) &&
              std::ranges::all_of(watching, [](const Site* site) { return site->quantizer->has_data(); });
  for (const Site* site : watching) {
    if (!observes_) site->quantizer->reset();
  }
}

void Fitting::tune() {
  for (const auto& step : steps_) step->tune(fit_, progress_);
}

}  // namespace wrapq
