#pragma once

#include <string>
#include <vector>

#include "wrapq/core/layer.h"

namespace wrapq {

/// Makes prepared layers that read one tensor a group with one input quantizer. As in `prepare`, an override
/// or a skip of one layer's input holds for all, and overrides that conflict are an error.
WRAPQ_API void merge_inputs(const std::vector<Layer*>& readers);

/// Rounds the output of `writer` with the input quantizer of `reader`, if their specs are the same. Only a
/// clip or a maximum may lie between the two.
WRAPQ_API void merge_output(Layer& writer, Layer& reader);

/// A batch norm in evaluation mode. The gain and the shift may be undefined.
struct BatchNormTerms {
  std::string name;
  Tensor mean;
  Tensor variance;
  Tensor gain;
  Tensor shift;
  double epsilon = 1e-5;
};

/// Makes `layer` compute the batch norm that follows it, which the model must no longer apply. No parameter
/// is written, and later changes to the norm's are not seen.
WRAPQ_API void fold_batch_norm(Layer& layer, const BatchNormTerms& norm);

}  // namespace wrapq
