#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/core/model.h"
#include "wrapq/core/peers.h"

namespace wrapq {

/// The names of each module's class and its bases, by the module's path. A pattern may begin with one, as
/// in `<Conv2d>` or `<Block>.mlp.*`.
using ModuleClasses = std::map<std::string, std::vector<std::string>>;

/// Places the recipe's quantizers. The model still computes in float. After an error it is as it was.
WRAPQ_API void prepare(Model& model, const Recipe& recipe, const ModuleClasses& classes = {});

struct CalibrateOptions {
  /// A folder in which the steps keep each finished group. The same job, run again, goes on from there.
  std::optional<std::filesystem::path> resume;
  /// The processes to share the work with. If all are given the same data, each takes a part of it.
  std::shared_ptr<Peers> peers;
  /// Where a text model's steps compute, a layer at a time. Unset: on a GPU if there is one.
  std::optional<at::Device> device;
};

/// Runs the recipe's steps, the first time, and shows `data` to the observers. Without data, a language model
/// samples its own. If the steps fail, the model is as it was.
WRAPQ_API void calibrate(Model& model, const BatchSource& data = {}, const Progress& progress = {},
                         const CalibrateOptions& options = {});

/// Freezes the scales and rounds the weights. Layers that no batch reached keep float inputs, with a warning.
WRAPQ_API void convert(Model& model, const Progress& progress = {});

/// Each quantizer once, in the order of the model's modules.
WRAPQ_API std::vector<std::shared_ptr<Quantizer>> quantizers(Model& model);

/// Whether `calibrate` has anything to learn.
WRAPQ_API bool needs_data(Model& model);

/// What each step did, and chose not to do, at each place.
WRAPQ_API std::vector<StepNote> step_notes(Model& model);

}  // namespace wrapq
