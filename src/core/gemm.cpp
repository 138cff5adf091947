#include "wrapq/core/gemm.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <c10/core/GradMode.h>

#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

/// oneDNN's ops have no C++ header, so they are called by name.
class OneDnnOp {
 public:
  explicit OneDnnOp(const char* name) : handle_(c10::Dispatcher::singleton().findSchema({name, ""})) {}

  bool exists() const { return handle_.has_value() && at::globalContext().userEnabledMkldnn(); }

  Tensor operator()(std::vector<c10::IValue> stack) const {
    handle_.value().callBoxed(stack);
    return stack.front().toTensor();
  }

 private:
  std::optional<c10::OperatorHandle> handle_;
};

c10::IValue optional_argument(const Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

c10::IValue no_scalars() { return c10::List<std::optional<at::Scalar>>(); }

const OneDnnOp& integer_gemm_op() {
  static const OneDnnOp op("onednn::qlinear_pointwise");
  return op;
}

/// Tries the largest products, which saturate on x86 without VNNI.
bool sums_are_wide() {
  constexpr int64_t kSize = 64;
  const Tensor one = at::full({}, 1, at::kFloat);
  const Tensor sums =
      integer_linear(at::full({kSize, kSize}, 255, at::kByte), {one, at::full({}, 0, at::kInt)},
                     pack_for_integer_gemm(at::full({kSize, kSize}, 127, at::kChar)), one, {});
  return (sums == kSize * 255 * 127).all().item<bool>();
}

}  // namespace

Tensor fast_linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  // MKL runs at half of oneDNN's speed on AMD CPUs, and takes one row on one thread. oneDNN is slower to
  // start.
  constexpr int64_t kLeastWork = 1 << 19;
  static const OneDnnOp op("mkldnn::_linear_pointwise");
  InterruptionScope::poll();
  const bool pays = x.numel() * weight.size(0) >= kLeastWork;
  const bool fits = x.is_cpu() && x.scalar_type() == at::kFloat && weight.scalar_type() == at::kFloat &&
                    x.size(-1) == weight.size(1);
  const bool is_recorded = c10::GradMode::is_enabled() && x.requires_grad();
  if (!pays || !fits || is_recorded || !op.exists()) return at::linear(x, weight, bias);
  return op({x, weight, optional_argument(bias), "none", no_scalars(), ""});
}

bool has_exact_integer_gemm(bool bounded_codes) {
  if (!integer_gemm_op().exists()) return false;
  static const bool wide = sums_are_wide();
  return wide || bounded_codes;
}

Tensor pack_for_integer_gemm(const Tensor& codes) {
  static const OneDnnOp op("onednn::qlinear_prepack");
  return op({codes, c10::IValue()});
}

Tensor integer_linear(const Tensor& codes, const Scaling& input, const Tensor& packed_weight,
                      const Tensor& weight_scale, const Tensor& bias) {
  InterruptionScope::poll();
  const Tensor scale = weight_scale.flatten();
  return integer_gemm_op()({codes, input.scale.item<double>(), input.zero_point.item<int64_t>(),
                            packed_weight, scale, scale.new_zeros(scale.sizes(), at::kInt),
                            optional_argument(bias), 1.0, int64_t{0}, at::kFloat, "none", no_scalars(), ""});
}

}  // namespace wrapq
