#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "core/digest.h"
#include "core/fitting.h"
#include "core/holding_out.h"
#include "core/ops/launch.h"
#include "core/stages.h"
#include "core/stand_ins.h"
#include "core/state.h"

namespace wrapq {
namespace {

constexpr const char* kNoBatches = "calibrate: the data holds no batch. A generator can be read only once.";

std::vector<std::shared_ptr<Quantizer>> observing_quantizers(Model& model) {
  std::vector<std::shared_ptr<Quantizer>> result;
  for (const Site* site : observing_sites(model)) {
    if (site->quantizer->name() == site->name) result.push_back(site->quantizer);
  }
  return result;
}

/// Runs `work` for one batch, and names the batch in its errors.
void for_batch(size_t index, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    fail("calibrate: batch {}: {}", index, error.what());
  }
}

/// Without steps nothing is fitted, so any batch will do to judge the result on.
void keep_for_verdict(Preparation& preparation, const Batch& batch) {
  constexpr size_t kKeptBatches = 4;
  if (!preparation.recipe.steps.empty()) return;
  preparation.held_out.push_back(copy_of(batch));
  if (preparation.held_out.size() > kKeptBatches) preparation.held_out.erase(preparation.held_out.begin());
}

/// `count` batches came before these.
void observe_batches(Model& model, const BatchSource& data, int64_t count, int64_t total,
                     const Progress& progress) {
  const auto watching = observing_quantizers(model);
  while (const std::optional<Batch> batch = data()) {
    for_batch(count, [&] {
      // A copy, since a model may change its input in place.
      model.observe(copy_of(*batch));
      for (const auto& quantizer : watching) quantizer->check_finite();
    });
    keep_for_verdict(*model.preparation(), *batch);
    if (progress) progress("calibrating", count + 1, total);
    ++count;
  }
  if (count == 0) fail(kNoBatches);
}

/// Takes all batches through one layer at a time, so that each weight is made once and then dropped.
void observe_by_layer(Model& model, const std::vector<Batch>& batches, size_t before, at::Device device,
                      const Progress& progress) {
  std::vector<std::unique_ptr<Stream>> streams(batches.size());
  for (size_t i = 0; i < batches.size(); ++i)
    for_batch(before + i, [&] { streams[i] = model.open(batches[i], device); });
  std::erase(streams, nullptr);
  const std::vector<Group> groups = model.groups();
  StandIns stand_ins;
  for (size_t index = 0; index < groups.size(); ++index) {
    stand_ins.enter(groups[index], device);
    for (size_t i = 0; i < streams.size(); ++i) for_batch(before + i, [&] { streams[i]->advance(index); });
    if (progress) progress("calibrating", static_cast<int64_t>(index) + 1, std::ssize(groups));
  }
  for (size_t i = 0; i < streams.size(); ++i) for_batch(before + i, [&] { streams[i]->finish(); });
}

/// Runs `observe`, and then gives every process's quantizers what all have seen.
void observe_together(Model& model, Peers& peers, const std::function<void()>& observe) {
  if (peers.size() == 1) return observe();
  const auto watching = observing_quantizers(model);
  std::vector<TensorMap> earlier;
  for (const auto& quantizer : watching) {
    earlier.push_back(quantizer->state());
    quantizer->reset();
  }
  observe();
  for (size_t i = 0; i < watching.size(); ++i) {
    const std::vector<TensorMap> states = peers.gather(watching[i]->state());
    watching[i]->reset();
    watching[i]->merge(earlier[i]);
    for (const TensorMap& state : states) watching[i]->merge(state);
  }
}

at::Device device_for(Model& model, const CalibrateOptions& options) {
  const std::vector<Layer*> layers = model.layers();
  const at::Device own = layers.empty() ? at::kCPU : layers.front()->weight.device();
  if (!model.is_sequential()) return own;
  return options.device.value_or(own.is_cpu() && ops::can_use_gpu() ? at::Device(at::kCUDA) : own);
}

void extend_digest(Preparation& preparation, const std::vector<Batch>& batches) {
  for (const Batch& batch : batches) {
    Digest digest;
    digest.add(std::to_string(preparation.data_digest));
    digest.add(std::vector{batch});
    preparation.data_digest = digest.value();
  }
}

BatchSource digested(const BatchSource& data, Preparation& preparation) {
  if (!data) return {};
  return [&data, &preparation] {
    std::optional<Batch> batch = data();
    if (batch) extend_digest(preparation, {*batch});
    return batch;
  };
}

/// Processes that were given different data must end with the same model, and so with one digest.
void join_digests(Preparation& preparation, Peers& peers) {
  Digest joined;
  bool differ = false;
  for (const TensorMap& theirs :
       peers.gather({{"digest", at::scalar_tensor(preparation.data_digest, at::kLong)}})) {
    joined.add(theirs.at("digest"));
    differ = differ || theirs.at("digest").item<int64_t>() != preparation.data_digest;
  }
  if (differ) preparation.data_digest = joined.value();
}

/// Reads data a few batches at a time, so that memory does not grow with it.
class Portions {
 public:
  Portions(Model& model, BatchSource data) : model_(model), data_(std::move(data)) {}

  /// Batches that hold as many samples as steps take, or the rest.
  std::vector<Batch> next() {
    std::vector<Batch> batches;
    for (int64_t samples = 0; data_ && samples < model_.preparation()->recipe.step_samples; ++read_) {
      const std::optional<Batch> batch = data_();
      if (!batch) {
        data_ = nullptr;
        break;
      }
      // A copy, since a loader may fill the same buffer again.
      batches.push_back(copy_of(*batch));
      for_batch(read_, [&] { samples += is_empty_batch(*batch) ? 0 : std::ssize(model_.split(*batch)); });
    }
    return batches;
  }
  bool has_more() const { return data_ != nullptr; }

 private:
  Model& model_;
  BatchSource data_;
  size_t read_ = 0;
};

/// The part of calibration that needs batches at hand: steps, or a share for each process.
void calibrate_at_once(Model& model, std::vector<Batch> batches, Portions& rest, const Progress& progress,
                       const CalibrateOptions& options) {
  Peers alone;
  Peers& peers = options.peers ? *options.peers : alone;
  const at::Device device = device_for(model, options);
  Digest digest;
  if (peers.size() > 1 || options.resume) digest.add(batches);
  // Processes that were given the same data share it out. Otherwise each has its own share already.
  const auto digests = peers.gather({{"digest", at::scalar_tensor(digest.value(), at::kLong)}});
  const bool shared = std::ranges::all_of(digests, [&](const TensorMap& theirs) {
    return theirs.at("digest").item<int64_t>() == digest.value();
  });
  if (shared && batches.empty()) fail(kNoBatches);

  std::optional<Fitting> fitting;
  if (has_steps_to_run(model)) {
    for (const auto& quantizer : quantizers(model)) quantizer->reset();
    fitting.emplace(model, batches, shared, peers, device, progress).run(options.resume, digest.value());
  }
  observe_together(model, peers, [&] {
    if (observing_sites(model).empty()) return;
    for (int64_t before = 0; !batches.empty(); batches = rest.next()) {
      const std::vector<Batch> own = shared ? share_of(batches, peers) : batches;
      if (own.empty()) continue;
      if (fitting && model.is_sequential()) {
        if (before > 0 || !fitting->has_observed()) observe_by_layer(model, own, before, device, progress);
      } else {
        observe_batches(model, batch_source(own), before, rest.has_more() ? 0 : before + std::ssize(own),
                        progress);
      }
      before += std::ssize(own);
      batches.clear();
    }
  });
  if (fitting) fitting->tune();
  join_digests(*model.preparation(), peers);
  model.preparation()->stepped = true;
}

}  // namespace

bool needs_data(Model& model) {
  return (has_steps_to_run(model) && !model.preparation()->recipe.optional_steps) ||
         !observing_sites(model).empty();
}

void calibrate(Model& model, const BatchSource& source, const Progress& progress,
               const CalibrateOptions& options) {
  Preparation& preparation = open_preparation(model, "calibrate");
  if (!needs_data(model) && !(source && has_steps_to_run(model))) return;
  // Steps leave tensors in the model that a later backward pass may need.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  const bool has_steps = has_steps_to_run(model);
  const bool at_once = has_steps || (options.peers && options.peers->size() > 1);
  const int64_t digest_before = preparation.data_digest;
  const BatchSource data = digested(source, preparation);
  if (data && !at_once) return observe_batches(model, data, 0, 0, progress);

  Portions portions(model, data);
  std::vector<Batch> batches = data ? portions.next() : model.sample_data(progress);
  if (!data && batches.empty())
    fail("calibrate: no data was given, and only a language model with a head can make its own.");
  if (!data) extend_digest(preparation, batches);
  if (!has_steps) return calibrate_at_once(model, std::move(batches), portions, progress, options);
  const State before = capture_state(model.sites(), model.layers());
  try {
    calibrate_at_once(model, std::move(batches), portions, progress, options);
  } catch (...) {
    restore_state(model, before);
    preparation.notes.clear();
    preparation.data_digest = digest_before;
    throw;
  }
}

}  // namespace wrapq
