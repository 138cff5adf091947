#pragma once

#include "analysis/study/judge.h"

namespace wrapq {

/// Looks for NaN and infinity on the data, on noise, and on inputs that are all white or all black.
std::vector<Study::Probe> probe(Model& model, const Judge& judge);

/// The range, histogram and rounding error of each rounded tensor, on one sample.
std::vector<Study::TensorRecord> record_tensors(Model& model, const Batch& sample,
                                                const std::vector<Part>& parts);

/// The model's outputs if each layer's weight, input and output were float16.
Metric::Outputs run_in_float16(Model& model, const Batch& sample);

}  // namespace wrapq
