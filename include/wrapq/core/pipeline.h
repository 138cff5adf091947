#pragma once

#include <memory>
#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// Places the recipe's quantizers. The model still computes in float. After an error it is as it was.
WRAPQ_API void prepare(Model& model, const Recipe& recipe);

/// Shows `data` to the observers. Without data, a language model samples its own.
WRAPQ_API void calibrate(Model& model, const BatchSource& data = {}, const Progress& progress = {});

/// Freezes the scales and rounds the weights. Layers that no batch reached keep float inputs, with a warning.
WRAPQ_API void convert(Model& model, const Progress& progress = {});

/// Each quantizer once, in the order of the model's modules.
WRAPQ_API std::vector<std::shared_ptr<Quantizer>> quantizers(Model& model);

/// Whether `calibrate` has anything to learn.
WRAPQ_API bool needs_data(Model& model);

}  // namespace wrapq
