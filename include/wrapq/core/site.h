#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/core/quantizer.h"
#include "wrapq/core/transform.h"

namespace wrapq {

/// What a tensor is to the model. The recipe chooses a spec, or none, by this.
enum class Role : std::uint8_t {
  weight,     ///< of a Linear or a convolution
  table,      ///< an embedding's weight, or a language model's head's
  input,      ///< of a weighted layer
  attention,  ///< queries and probabilities
  cache,      ///< keys and values
  other,      ///< any other activation
  gain,       ///< a norm's weight
  optional,   ///< quantized only if an override names it
};

/// A tensor in a model that a recipe may put a quantizer on.
struct WRAPQ_API Site {
  explicit Site(Role role, int64_t token_axis = 1) : role(role), token_axis(token_axis) {}

  Tensor operator()(const Tensor& x) const { return pass(apply_transform(transform, x)); }
  /// Passes `x` through the thread's tap if it has one, else through the quantizer if there is one.
  Tensor pass(const Tensor& x) const;
  /// The same without the tap.
  Tensor quantize(const Tensor& x) const;
  bool observes() const { return quantizer && quantizer->observes(); }
  bool rounds() const { return quantizer && quantizer->rounds(); }
  bool is_constant() const { return role == Role::weight || role == Role::table || role == Role::gain; }

  Role role;
  /// Where the tokens run, for leaving padding out. Axis 0 is the batch.
  int64_t token_axis;
  int64_t channel_axis = -1;
  /// The site of the first reader of the same tensor, whose quantizer this one shares.
  const Site* leader = nullptr;
  /// For a gain: the tensor, since no data is needed to see it.
  const Tensor* constant = nullptr;
  /// The whole dotted name, set by the model that holds it.
  std::string name;
  /// Other names that a recipe's patterns may match.
  std::vector<std::string> aliases;
  std::shared_ptr<Quantizer> quantizer;
  /// Whether an override chose the spec, which steps then leave alone.
  bool overridden = false;
  bool skipped = false;
  /// The bounds that the model clips the tensor to before anything reads it. Its range need cover no more.
  std::optional<std::pair<double, double>> clip;
  /// What steps do to the tensor before it is rounded.
  Transform transform;
};

/// While alive, takes over every site that this thread passes. Layers then avoid their fused paths.
class WRAPQ_API Tap {
 public:
  Tap();
  Tap(const Tap&) = delete;
  Tap& operator=(const Tap&) = delete;
  virtual ~Tap();

  /// Returns what flows on. For a weight, `x` is the stored tensor, whose type may differ from the input's.
  virtual Tensor visit(const Site& site, const Tensor& x) = 0;
  static Tap* current();

 private:
  Tap* outer_;
};

/// While alive, tells this thread's sites which tokens are real.
class WRAPQ_API PaddingScope {
 public:
  /// `real` is bool [batch, length], or undefined if there is no padding.
  explicit PaddingScope(Tensor real);
  PaddingScope(const PaddingScope&) = delete;
  PaddingScope& operator=(const PaddingScope&) = delete;
  ~PaddingScope();

  /// The real tokens of `x`, at the same rank.
  static Tensor strip(const Tensor& x, int64_t token_axis);

 private:
  Tensor real_;
  Tensor indices_;
  PaddingScope* outer_;
};

}  // namespace wrapq
