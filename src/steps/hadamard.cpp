// An online block Hadamard (QuaRot, Ashkboos et al., 2024): blocks of the input's channels are mixed at
// inference, which spreads their outliers, and the weight undoes that.
#include <map>

#include "steps/choice.h"
#include "steps/flat_matrix.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

class Hadamard : public Step {
 public:
  Hadamard() {
    for (const int64_t size : {16, 32, 64, 128}) matrices_[size] = scrambling_matrix(size);
  }

  Phase phase() const override { return Phase::conditioning; }

  void on_group(GroupFit& fit) override {
    if (fit.group().layers.front()->target->keeps_architecture)
      return fit.note({"hadamard", fit.group().name(), false, "the target cannot run it"});
    Conditioning candidate = fit.conditioning;
    candidate.mix = Tensor();
    ConditioningChoice choice(fit, "hadamard", candidate);
    const Tensor factor = candidate.factor;
    for (const auto& [size, matrix] : matrices_) {
      if (fit.weight().size(1) % size != 0) continue;
      const std::string detail = fmt::format("blocks of {}", size);
      choice.offer({candidate.centre, factor, matrix}, detail);
      // A mixed input needs less smoothing, which spares the weight.
      if (factor.defined() && size >= 64) choice.offer({candidate.centre, factor.pow(0.65), matrix}, detail);
    }
    choice.adopt();
  }

 private:
  std::map<int64_t, Tensor> matrices_;
};

const bool kHadamardRegistered = register_step("hadamard", [] { return std::make_shared<Hadamard>(); });

}  // namespace
}  // namespace wrapq
