#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/core/recipe.h"
#include "wrapq/core/stream.h"

namespace wrapq {

/// The arguments of one call.
struct Batch {
  Batch() = default;
  Batch(Tensor only) : args{std::move(only)} {}           // NOLINT(google-explicit-constructor)
  Batch(std::vector<Tensor> args, TensorMap kwargs = {})  // NOLINT(google-explicit-constructor)
      : args(std::move(args)), kwargs(std::move(kwargs)) {}

  std::vector<Tensor> args;
  TensorMap kwargs;
};

/// A batch that shares no memory with `batch`.
WRAPQ_API Batch copy_of(const Batch& batch);

/// Gives the next batch, or nothing at the end. It is read once.
using BatchSource = std::function<std::optional<Batch>()>;

template <class Batches>
BatchSource batch_source(const Batches& batches) {
  return [next = batches.begin(), end = batches.end()]() mutable -> std::optional<Batch> {
    if (next == end) return std::nullopt;
    return Batch(*next++);
  };
}

/// Told of work done; `total` is 0 when unknown. It may throw to stop the work.
using Progress = std::function<void(const std::string& stage, int64_t done, int64_t total)>;

/// What one step decided for one place: a layer, the first layer of a group, or "model".
struct StepNote {
  std::string step;
  std::string place;
  bool applied = false;
  std::string detail;
  /// Without and with the step, on rows that it did not fit.
  double error_before = 0;
  double error_after = 0;
};

/// What `prepare` leaves in a model, and calibration adds to.
struct WRAPQ_API Preparation {
  /// Replaces the same step's earlier note on the same place, among those from `first` on.
  void add_note(StepNote note, size_t first = 0);

  Recipe recipe;
  bool converted = false;
  /// Whether the recipe's steps have run.
  bool stepped = false;
  /// Between `begin_training` and `end_training`.
  bool training = false;
  /// Of all the batches that `calibrate` has read, in order. 0 if there were none.
  int64_t data_digest = 0;
  std::vector<StepNote> notes;
  /// A few calibration samples, to judge the result on.
  std::vector<Batch> held_out;
  /// Whether samples were so few that the steps had to fit those too.
  bool held_out_was_fitted = false;
};

using SiteFilter = std::function<bool(const Site&)>;

/// How much of the calibration data steps work on.
struct StepLimits {
  int64_t samples = std::numeric_limits<int64_t>::max();
  /// Of a Linear's input, and of a convolution's patches, from all samples together.
  int64_t rows = std::numeric_limits<int64_t>::max();
  int64_t patches = 8192;
  /// What all streams together may keep of the groups' inputs. Past it, they compute them again.
  int64_t bytes = int64_t{256} << 20;
};

/// Told the gradient at a Linear's output, as [rows, out], for the sample of this index.
using GradientSink = std::function<void(size_t sample, Layer& layer, const Tensor& gradient)>;

/// What algorithms need of a model, whichever framework runs it.
class WRAPQ_API Model {
 public:
  virtual ~Model() = default;

  /// Every site, named, in the order of the model's modules. The layers' sites are among them.
  virtual std::vector<Site*> sites() = 0;
  virtual std::vector<Layer*> layers() = 0;
  /// The names of weighted layers that cannot be quantized.
  virtual std::vector<std::string> bare_layers() { return {}; }
  /// Once the recipe's quantizers are placed, adds those that the target's kernels need.
  virtual void place_for_target(const Target& target, const SiteFilter& is_skipped);

  /// The float outputs for `batch`.
  virtual std::vector<Tensor> run(const Batch& batch) = 0;
  /// The same with nothing rounded.
  virtual std::vector<Tensor> run_unrounded(const Batch& batch);
  /// Runs as much of the model as its quantizers need to see.
  virtual void observe(const Batch& batch) { run(batch); }
  /// Calibration data of the model's own making; empty if it cannot make any.
  virtual std::vector<Batch> sample_data(const Progress& /*progress*/) { return {}; }
  /// The same, but `count` samples that each go on from a piece of `samples`.
  virtual std::vector<Batch> continuations(const std::vector<Batch>& /*samples*/, int64_t /*count*/,
                                           const Progress& /*progress*/) {
    return {};
  }

  /// Its groups in the order in which they run. By default, those of `layers()` that share no codes.
  virtual std::vector<Group> groups();
  /// Whether a stream runs only the group at hand, on its layers' stand-ins. By default it runs the whole
  /// model.
  virtual bool is_sequential() const { return false; }
  /// Starts `batch` on its way. A sequential model computes on `device`, and gives null for an empty batch.
  virtual std::unique_ptr<Stream> open(const Batch& batch, at::Device device);
  /// The samples in `batch`, without their padding, where the model can tell them apart.
  virtual std::vector<Batch> split(const Batch& batch) { return {batch}; }
  /// As much of a sample as a quick trial needs.
  virtual Batch shortened(const Batch& sample) { return sample; }
  /// For data like `sample`. By default a sequential model has none, and any other runs it to find out.
  virtual StepLimits step_limits(const Batch& sample);
  /// Whether `send_gradients` has any to send.
  virtual bool has_gradients() const { return false; }
  /// Runs `samples` backward through the float model, from a loss whose gradient has the covariance of its
  /// curvature. The layer has its stand-in while `sink` is told of it.
  virtual void send_gradients(const std::vector<Batch>& /*samples*/, at::Device /*device*/,
                              const GradientSink& /*sink*/, const Progress& /*progress*/) {}
  virtual std::optional<ResidualStream> residual_stream() { return {}; }
  virtual std::vector<ChannelSpace> channel_spaces() { return {}; }
  /// Whether it stops applying a batch norm once a layer names that as folded.
  virtual bool drops_folded_norms() const { return false; }
  /// Whatever but its weights decides what it computes.
  virtual std::string describe() const { return {}; }

  /// Null until prepared.
  virtual std::shared_ptr<Preparation> preparation() = 0;
  virtual void set_preparation(std::shared_ptr<Preparation> preparation) = 0;
};

}  // namespace wrapq
