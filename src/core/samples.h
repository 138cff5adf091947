#pragma once

#include <memory>
#include <vector>

#include "core/stand_ins.h"
#include "wrapq/core/group_fit.h"

namespace wrapq {

/// The samples that steps learn from, each on its way through the model.
///
/// With `two_streams` each also goes through the float model, so that a group can make up for the rounding
/// of those before it.
class Samples {
 public:
  /// With no `held_out` samples, some rows of each fitted one are held out instead, but for the last
  /// `written`.
  Samples(Model& model, const std::vector<Batch>& fitted, size_t written, const std::vector<Batch>& held_out,
          bool by_rows, bool two_streams, const StepLimits& limits, at::Device device);

  /// Brings the samples to the group.
  void enter(size_t index, const Group& group);
  RowSource fitted();
  /// Call it before reading the fitted rows.
  Rows held_out();
  /// Moves past the group, whose float weight is now `weight`. If `observes`, the group's input sees each
  /// sample.
  void leave(const Tensor& weight, bool observes);

 private:
  struct Sample {
    std::unique_ptr<Stream> stream;
    /// Null without two streams.
    std::unique_ptr<Stream> float_stream;
    bool is_held_out = false;
    bool is_written = false;
  };
  Rows rows(Sample& sample, bool held_out);
  /// Whether there are held-out samples, or fitted ones, and none of them reaches the group.
  bool all_miss_group(bool held_out);

  /// Those that streams must not show anything to. A stream of the whole model sees to that itself.
  std::vector<std::shared_ptr<Quantizer>> quantizers_;
  bool sequential_;
  bool by_rows_;
  /// Whether this group is judged on some rows of every sample.
  bool splits_rows_ = false;
  bool two_streams_;
  int64_t kept_bytes_;
  at::Device device_;
  std::vector<Sample> samples_;
  StandIns stand_ins_;
  size_t index_ = 0;
  const Group* group_ = nullptr;
};

}  // namespace wrapq
