// What a text model's passes for calibration share.
#pragma once

#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {

/// As `model.begin`, on `device` and in float32: steps measure small errors, which half types would drown.
TextStream begin_in_float(QuantTextModelImpl& model, const TextInputs& inputs, at::Device device);

/// A token for each row of `logits`, as [rows, 1].
Tensor draw_tokens(const Tensor& logits, at::Generator& random);

}  // namespace wrapq
