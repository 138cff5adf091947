#pragma once

#include <memory>
#include <string>
#include <vector>

#include "wrapq/core/observer.h"

namespace wrapq {

/// An ONNX model that is in no file.
struct EncodedModel {
  /// Its ModelProto.
  std::string bytes;
  /// Its external data, as uint8, by location. A session may read them for as long as it lives.
  TensorMap files;
  /// False for a file meant for another runtime, which this one should only interpret.
  bool optimize = true;
};

/// The time of one kernel in one run.
struct KernelTime {
  std::string node;
  std::string op_type;
  double milliseconds = 0;
};

/// What runs ONNX models. wrapq links no runtime, so an application passes its own.
class WRAPQ_API Runtime {
 public:
  class Session {
   public:
    virtual ~Session() = default;
    /// The named outputs, in that order. `feeds` are contiguous, on the CPU, and of the inputs' types.
    virtual std::vector<Tensor> run(const TensorMap& feeds, const std::vector<std::string>& outputs) = 0;
  };

  virtual ~Runtime() = default;
  virtual std::shared_ptr<Session> open(const EncodedModel& model) = 0;
  /// Empty if the runtime cannot tell.
  virtual std::vector<KernelTime> profile(const EncodedModel& /*model*/, const TensorMap& /*feeds*/) {
    return {};
  }
};

}  // namespace wrapq
