// Finds the sets of tensors whose channels can be scaled together at no cost.
#include <algorithm>
#include <map>
#include <unordered_set>

#include "onnx/file/parts.h"

namespace wrapq::exporting {
namespace {

using Kind = Layer::Kind;

/// Follows one convolution's channels in both directions, until layers end them on every side.
class SpaceWalk {
 public:
  SpaceWalk(const Parts& parts, const FileLayer& start)
      : parts_(parts), channels_(start.layer.weight.size(0)), rank_(start.layer.weight.dim()) {
    reach(start.output);
    // A visit adds to the values.
    for (size_t next = 0; next < values.size();) visit(Name(values[next++]));
  }

  ChannelSpace space;
  std::vector<Name> values;
  bool is_closed = true;

 private:
  void reach(const Name& value) {
    if (seen_.insert(value).second) values.push_back(value);
  }

  bool averages_over_space(const Node* node) const {
    if (!is_op(node, {"ReduceMean"})) return false;
    Ints axes = ints_attribute(*node, "axes");
    if (const Tensor listed = parts_.weights.stored(input_of(*node, 1)); listed.defined()) {
      const Tensor numbers = listed.to(at::kLong).flatten();
      axes.assign(numbers.const_data_ptr<int64_t>(), numbers.const_data_ptr<int64_t>() + numbers.numel());
    }
    return std::ssize(axes) == rank_ - 2 &&
           std::ranges::all_of(axes, [&](int64_t axis) { return (axis < 0 ? axis + rank_ : axis) >= 2; });
  }

  bool pools_globally(const Node* node) const {
    return is_op(node, {"GlobalAveragePool", "GlobalMaxPool"}) || averages_over_space(node);
  }

  bool flattens(const Node* node) const {
    return is_op(node, {"Flatten", "Reshape", "Squeeze"}) &&
           pools_globally(parts_.index.producer(node->input(0)));
  }

  bool is_flat(const Name& value) const {
    const Node* maker = parts_.index.producer(value);
    return flattens(maker) || (averages_over_space(maker) && int_attribute(*maker, "keepdims", 1) == 0);
  }

  /// Goes on through a node that gives a channel times a positive factor when it is given one.
  bool pass(const Node* node) {
    const bool adds = is_op(node, {"Add", "Sum"});
    if (!adds && !pools_globally(node) && !flattens(node) &&
        !is_op(node, {"Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool"})) {
      return false;
    }
    for (int i = 0; i < (adds ? node->input_size() : 1); ++i) reach(input_of(*node, i));
    reach(node->output(0));
    return true;
  }

  bool add_reader(Layer& layer, const Name& value) {
    space.readers.push_back(&layer);
    if (layer.kind == Kind::linear) return is_flat(value) && layer.weight.size(1) == channels_;
    return layer.kind == Kind::convolution && !is_flat(value) && layer.weight.dim() == rank_ &&
           layer.weight.size(1) * layer.window.groups == channels_;
  }

  void visit(const Name& value) {
    if (FileLayer* writer = parts_.layer_making(value)) {
      Layer& layer = writer->layer;
      space.writers.push_back(&layer);
      is_closed &=
          layer.kind == Kind::convolution && layer.weight.size(0) == channels_ && layer.weight.dim() == rank_;
    } else {
      is_closed &= pass(parts_.index.producer(value));
    }
    for (const Node* node : parts_.index.readers(value)) {
      FileLayer* reader = parts_.layer_at(node);
      const bool as_data = input_of(*node, 0) == value || is_op(node, {"Add", "Sum"});
      is_closed &= as_data && (reader != nullptr ? reader->addend != value && add_reader(reader->layer, value)
                                                 : !is_flat(value) && pass(node));
    }
  }

  const Parts& parts_;
  int64_t channels_;
  int64_t rank_;
  std::unordered_set<Name> seen_;
};

}  // namespace

void find_channel_spaces(Parts& parts) {
  std::map<const void*, int> uses;
  for (const FileLayer& found : parts.layers) ++uses[found.layer.weight.unsafeGetTensorImpl()];
  const auto is_tied = [&](const Layer* layer) { return uses[layer->weight.unsafeGetTensorImpl()] > 1; };
  std::unordered_set<Name> walked;
  for (const FileLayer& start : parts.layers) {
    if (start.layer.kind != Kind::convolution || walked.contains(start.output)) continue;
    const SpaceWalk walk(parts, start);
    walked.insert(walk.values.begin(), walk.values.end());
    const ChannelSpace& space = walk.space;
    if (!walk.is_closed || space.readers.empty() || std::ranges::any_of(space.writers, is_tied) ||
        std::ranges::any_of(space.readers, is_tied)) {
      continue;
    }
    parts.spaces.push_back(space);
    for (const Name& value : walk.values) parts.scaled_like[value] = &start.layer;
  }
}

}  // namespace wrapq::exporting
