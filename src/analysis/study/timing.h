#pragma once

#include "analysis/study/parts.h"

namespace wrapq {

/// Whether the model is an ONNX file, which a tap can only watch.
bool is_file(Model& model);

/// Times the candidates that the study has trials for, and finds where the float model's time goes. What it
/// cannot do, it adds to `not_measured`. `neutral` may be null.
void measure_time(const Subject& subject, const Subject::Candidate& everything,
                  const Subject::Candidate* neutral, const std::vector<Part>& parts, Study& study,
                  const Progress& progress);

}  // namespace wrapq
