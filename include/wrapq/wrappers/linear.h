#pragma once

#include <initializer_list>
#include <vector>

#include "wrapq/wrappers/weighted.h"

namespace torch::nn {
class Linear;
}

namespace wrapq {

/// A Linear layer. Converted to 8-bit integers, it runs on integer GEMM wherever that is exact.
/// On a GPU with FP8 GEMM, E4M3 runs on that.
class WRAPQ_API QuantLinearImpl : public WeightedWrapper {
 public:
  explicit QuantLinearImpl(const torch::nn::Linear& linear);
  /// `weight` is [out, in].
  explicit QuantLinearImpl(Tensor weight, Tensor bias = {});

  Tensor forward(const Tensor& x);

  /// Makes it a language model's head, of which a recipe quantizes only the weight, as it does a table.
  void mark_as_head();

  /// Makes layers that read one tensor share its quantizer. Call them through `project`.
  static void share_input(std::initializer_list<QuantLinearImpl*> readers);
  /// Each reader's output, with `input` rounded once.
  static std::vector<Tensor> project(const Tensor& input, std::initializer_list<QuantLinearImpl*> readers);

 private:
  bool runs_on_codes(const Tensor& x) const;
  bool runs_on_integers(const Tensor& x) const;
  bool runs_on_fp8(const Tensor& x) const;
  Tensor product_of_codes(const Tensor& codes, const Scaling& input, at::ScalarType dtype);
  Tensor float_product(const Tensor& x);
  Tensor product_in_parts(const Tensor& x);
};
TORCH_MODULE(QuantLinear);

}  // namespace wrapq
