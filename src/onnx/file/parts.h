#pragma once

#include <deque>

#include "onnx/file/opsets.h"
#include "onnx/file/weights.h"
#include "wrapq/core/model.h"

namespace wrapq::exporting {

/// A weighted node, with the bias and the batch norm that follow it.
struct FileLayer {
  const Name& input() const { return node->input(layer.kind == Layer::Kind::embedding ? 1 : 0); }

  Layer layer;
  const Node* node = nullptr;
  /// The type in which it computes.
  DataType type = onnx::TensorProto::FLOAT;
  /// The nodes after `node` that the weight and bias stand for, and what the last of them all gives.
  std::vector<const Node*> absorbed;
  Name output;
  /// What a Gemm adds, if that is no bias.
  Name addend;
};

/// A weighted node that cannot be quantized.
struct BareLayer {
  const Node* node;
  std::string name;
  std::string reason;
};

/// Where an activation's site is.
struct Place {
  Site* site = nullptr;
  Name value;
  DataType type = onnx::TensorProto::FLOAT;
  /// The node whose site it is. Null for an input of the model.
  const Node* node = nullptr;
  /// The input of that node which it rounds. Unset if it rounds the value for all readers.
  std::optional<int> input;
};

/// The sum of a convolution's output and another activation.
struct Residual {
  std::array<const Place*, 2> terms;
  /// Past the Relu that follows, if one does.
  const Place* sum;
};

/// The gain and the shift that end a norm which only one group reads.
struct Affine {
  struct Parameter {
    /// Null for a norm without a shift.
    const Node* node = nullptr;
    int input = 0;
    Tensor values;
  };
  Parameter gain;
  Parameter shift;
};

/// A float graph as layers and sites. It points into the graph.
struct Parts {
  Parts(const Graph& graph, Runtime* runtime);

  FileLayer* layer_at(const Node* node) const;
  /// The layer that `value` comes out of.
  FileLayer* layer_making(const Name& value) const;
  /// The place that rounds `value` for all its readers, or null.
  const Place* place_of(const Name& value) const;
  std::optional<int> rank_of(const Name& value) const;

  const Graph& graph;
  Index index;
  ValueTypes types;
  Weights weights;
  std::deque<FileLayer> layers;
  std::vector<BareLayer> bare;
  /// In the order of the nodes.
  std::vector<Site*> sites;
  std::deque<Place> places;
  std::vector<Residual> residuals;
  /// By the value that they give.
  std::unordered_map<Name, Affine> affines;
  std::vector<ChannelSpace> spaces;
  /// A layer whose outputs' transform a value shares.
  std::unordered_map<Name, const Layer*> scaled_like;

  std::deque<Site> own_sites;
  std::unordered_map<const Node*, FileLayer*> layers_by_node;
  std::unordered_map<Name, FileLayer*> layers_by_output;
  std::unordered_map<Name, const Place*> places_by_value;
};

/// Whether the node's outputs hold only values of its first input, or zero and bounds in their place.
bool moves_values(const Node& node);

/// The passes that fill `Parts`, in this order.
void find_layers(Parts& parts);
void find_sites(Parts& parts);
void find_channel_spaces(Parts& parts);

/// The Relu, or the Clip with fixed bounds, that alone reads `value`. Null if there is none.
const Node* rectifier_after(const Parts& parts, const Name& value);

/// Adds and drops quantizers as the target's kernels need.
void place_for_target(Parts& parts, const Target& target, const SiteFilter& is_skipped);

}  // namespace wrapq::exporting
