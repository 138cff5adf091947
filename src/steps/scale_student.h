#pragma once

#include <functional>
#include <map>

#include "wrapq/core/model.h"

namespace wrapq {

/// A model run on the codes that steps have chosen, with each of their scales times a factor that can be
/// learnt. All else stays in float. The weights' quantizers are frozen while it lives.
class ScaleStudent {
 public:
  explicit ScaleStudent(Model& model);
  ScaleStudent(const ScaleStudent&) = delete;
  ScaleStudent& operator=(const ScaleStudent&) = delete;
  ~ScaleStudent();

  /// The model's first output, in float32.
  Tensor output(const Batch& batch);
  /// The gradient for `log_factors`, given a function from the output to the gradient for that.
  Tensor gradient(const Batch& batch, const std::function<Tensor(const Tensor&)>& of_output);
  /// Moves the factors into the quantizers' scales.
  void adopt();

  /// One for each scale of each weight, flat.
  Tensor log_factors;

 private:
  class Weights;
  Tensor share_of(const Tensor& all, const Quantizer& quantizer) const;
  Tensor scale_of(const Quantizer& quantizer) const;

  Model& model_;
  std::vector<Quantizer*> quantizers_;
  /// Where each one's factors begin.
  std::map<const Quantizer*, int64_t> offsets_;
};

}  // namespace wrapq
