#pragma once

#include <vector>

#include "wrapq/core/stream.h"

namespace wrapq {

/// While alive, lets a sequential model's streams run the latest two groups on weights that are made once.
class StandIns {
 public:
  StandIns() = default;
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns();

  /// Adds the group with its float weights, and drops the one before the last.
  void enter(const Group& group, at::Device device);
  /// Takes the latest group's weights anew: `weight` in float, and from its quantizers if `rounded`.
  void update(const Tensor& weight, bool rounded);
  /// Makes the layers run on their rounded weights, or on the float ones.
  void choose(bool rounded);

 private:
  struct Entry {
    Layer* layer = nullptr;
    Layer::StandIn exact;
    Layer::StandIn rounded;
  };
  std::vector<Entry> previous_;
  std::vector<Entry> latest_;
};

}  // namespace wrapq
