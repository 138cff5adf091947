#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "wrapq/core/layer.h"

namespace wrapq {

/// The Linear layers that read one tensor, or one convolution, whose rows are then patches of its input.
struct Group {
  const std::string& name() const { return layers.front()->name; }
  /// Only a Linear's input can be conditioned.
  bool is_linear() const { return layers.front()->kind == Layer::Kind::linear; }

  std::vector<Layer*> layers;
  /// Its one layer's output is added to the residual stream.
  bool writes_residual = false;
  /// Moves a division of the input's channels into whatever makes the input. Empty if nothing can take it.
  std::function<void(const Tensor& factor)> fold;
  /// Gives channels that `fold` cannot tell apart their largest value. Empty if there are none.
  std::function<Tensor(const Tensor& values)> tie;
  /// Whether export moves a division, or a subtraction, of the input into the norm that makes it.
  bool divides_freely = false;
  bool centres_freely = false;
};

/// One sample on its way through a model, a group at a time and in order.
class WRAPQ_API Stream {
 public:
  virtual ~Stream() = default;

  /// What the group reads, as [rows, in], before its own site. Undefined if the sample never reaches it.
  /// The stream may keep `budget` bytes to spare itself work.
  virtual Tensor input(size_t group, int64_t budget) = 0;
  /// Moves past the group, whose layers and those of the one before may be needed.
  virtual void advance(size_t group) = 0;
  /// Runs whatever else the quantizers need to see.
  virtual void finish() = 0;
  /// The residual stream as [rows, width], where the model has one.
  virtual Tensor residual() const { return {}; }

  /// This sample's share of `StepLimits::rows` and `patches`.
  int64_t most_rows = std::numeric_limits<int64_t>::max();
  int64_t most_patches = std::numeric_limits<int64_t>::max();
};

/// Layers that are joined only by ops, such as Relu, pooling and sums, that a positive factor on a channel
/// passes through. Dividing the writers' outputs and the readers' inputs alike changes nothing.
struct ChannelSpace {
  std::vector<Layer*> writers;
  std::vector<Layer*> readers;
};

/// What must change together when a decoder's residual stream or its heads are rotated.
struct ResidualStream {
  /// Attention or an MLP.
  struct Branch {
    Site* gain = nullptr;
    std::vector<Layer*> readers;
    Layer* writer = nullptr;
  };
  struct Heads {
    Layer* values = nullptr;
    Layer* output = nullptr;
    Site* queries = nullptr;
    Site* keys = nullptr;
    int64_t width = 0;
  };

  /// The model undoes this site's transform wherever the stream comes out.
  Site* entry = nullptr;
  std::vector<Branch> branches;
  std::vector<Heads> heads;
};

}  // namespace wrapq
