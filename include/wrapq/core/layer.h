#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "wrapq/core/site.h"
#include "wrapq/core/target.h"

namespace wrapq {

/// A weighted layer as algorithms see it, whichever framework runs it.
class WRAPQ_API Layer {
 public:
  enum class Kind : std::uint8_t { linear, convolution, transposed_convolution, embedding };

  Layer(Kind kind, Tensor weight, Tensor bias = {});

  /// The weight and bias to round, in float32. The bias may be undefined.
  Tensor float_weight() const;
  Tensor float_bias() const;

  /// Freezes the weight's quantizer, within what the target's kernels can take, and keeps its codes.
  void round_weight();

  /// Whether input and weight are rounded as 8-bit integer kernels take them.
  bool has_integer_operands() const;
  /// The scale of the int32 bias that the target wants, one an output channel, or undefined for a float bias.
  Tensor bias_scale() const;
  /// The block in which the target rounds this layer's float input by itself, or 0.
  int64_t runtime_input_block() const;

  Kind kind;
  std::string name;
  /// The model's own parameters. wrapq never writes to them.
  Tensor weight;
  Tensor bias;
  Site input_site{Role::input};
  Site weight_site{Role::weight};
  Site output_site{Role::other};
  /// Set by `prepare`.
  const Target* target = nullptr;
};

}  // namespace wrapq
