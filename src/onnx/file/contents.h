#pragma once

#include "onnx/file/reader.h"
#include "onnx/file/sessions.h"
#include "wrapq/onnx/model.h"

namespace wrapq {

struct OnnxModel::Contents {
  Contents(exporting::Source read, std::shared_ptr<Runtime> runtime);

  /// Found when first needed, since a file that is only run has no use for them.
  exporting::Parts& parts();

  exporting::Source source;
  std::shared_ptr<Runtime> runtime;
  exporting::Sessions sessions;
  std::vector<OnnxValue> inputs;
  std::vector<OnnxValue> outputs;

 private:
  std::optional<exporting::Parts> parts_;
};

}  // namespace wrapq
