#pragma once

#include "onnx/nodes.h"
#include "wrapq/onnx/model.h"

namespace wrapq::exporting {

OnnxValue describe(const onnx::ValueInfoProto& value);

/// The batch by input name, in the inputs' types. Keys that name no input are left out.
TensorMap feeds_for(const std::vector<OnnxValue>& inputs, const Batch& batch);

/// Throws if an input holds what would spoil a range. Minus infinity may be a mask.
void require_usable(const TensorMap& feeds);

}  // namespace wrapq::exporting
