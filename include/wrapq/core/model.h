#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/core/layer.h"
#include "wrapq/core/recipe.h"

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

/// What `prepare` leaves in a model.
struct Preparation {
  Recipe recipe;
  bool converted = false;
};

/// What algorithms need of a model, whichever framework runs it.
class WRAPQ_API Model {
 public:
  virtual ~Model() = default;

  /// Every site, named, in the order of the model's modules. The layers' sites are among them.
  virtual std::vector<Site*> sites() = 0;
  virtual std::vector<Layer*> layers() = 0;
  /// The names of weighted layers that cannot be quantized.
  virtual std::vector<std::string> bare_layers() { return {}; }

  /// The float outputs for `batch`.
  virtual std::vector<Tensor> run(const Batch& batch) = 0;
  /// Runs as much of the model as its quantizers need to see.
  virtual void observe(const Batch& batch) { run(batch); }
  /// Calibration data of the model's own making; empty if it cannot make any.
  virtual std::vector<Batch> sample_data(const Progress& /*progress*/) { return {}; }

  /// Null until prepared.
  virtual std::shared_ptr<Preparation> preparation() = 0;
  virtual void set_preparation(std::shared_ptr<Preparation> preparation) = 0;
};

}  // namespace wrapq
