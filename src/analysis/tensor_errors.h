#pragma once

#include <functional>
#include <vector>

#include "wrapq/analysis/verdict.h"

namespace wrapq {

/// What each quantizer alone does to its tensor, from the worst on. `run` must pass a short sample through
/// the model, and is called with every quantizer off. `real` is as for `PaddingScope`.
std::vector<Verdict::TensorError> tensor_errors(Model& model, const std::function<void()>& run,
                                                const Tensor& real = {});

}  // namespace wrapq
