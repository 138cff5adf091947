#include <gmock/gmock.h>
#include <torch/torch.h>

#include "support/refusal.h"
#include "wrapq/core/step.h"
#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/module_model.h"

namespace wrapq {
namespace {

/// Divides each channel of the input by its root mean square.
class Whiten : public Step {
 public:
  Phase phase() const override { return Phase::conditioning; }

  void on_group(GroupFit& fit) override {
    const Conditioning whitened{.factor = fit.statistics().mean_square.sqrt()};
    const double before = fit.error(fit.conditioning);
    const double after = fit.error(whitened);
    if (after < before) fit.conditioning = whitened;
    fit.note({"whiten", fit.group().name(), after < before, "", before, after});
  }
};

/// Rounds every weight down, to whole sixteenths.
class Floor : public Step {
 public:
  Phase phase() const override { return Phase::rounding; }

  void on_group(GroupFit& fit) override {
    const Tensor scale = torch::full({fit.weight().size(0), 1}, 1.0 / 16);
    fit.set_rounded(*fit.group().layers.front(), (fit.weight() * 16).floor() / 16,
                    {scale, torch::zeros_like(scale, at::kInt)});
  }
};

class FailAtTheEnd : public Step {
 public:
  void end(ModelFit& /*fit*/) override { fail("no luck."); }
};

const bool kRegistered = register_step("whiten", [] { return std::make_shared<Whiten>(); }) &&
                         register_step("floor", [] { return std::make_shared<Floor>(); }) &&
                         register_step("fail", [] { return std::make_shared<FailAtTheEnd>(); });

class UsersStep : public testing::Test {
 protected:
  UsersStep() {
    torch::manual_seed(0);
    const Tensor sizes = torch::logspace(-1, 1, 32);
    weight = torch::randn({24, 32}) / sizes / 8;
    x = torch::randn({256, 32}) * sizes;
  }

  QuantLinear prepared(std::vector<std::string> steps) const {
    QuantLinear layer(weight);
    Recipe recipe;
    recipe.steps = std::move(steps);
    prepare(layer, recipe);
    return layer;
  }

  QuantLinear converted(std::vector<std::string> steps) const {
    QuantLinear layer = prepared(std::move(steps));
    calibrate(layer, x.split(32));
    convert(layer);
    return layer;
  }

  double error(QuantLinear layer) const { return (layer(x) - x.mm(weight.t())).norm().item<double>(); }

  Tensor weight;
  Tensor x;
};

TEST_F(UsersStep, ConditionsTheInputAndIsNoted) {
  const QuantLinear layer = converted({"whiten"});
  EXPECT_LT(error(layer) * 5, error(converted({})));
  const auto notes = step_notes(layer);
  ASSERT_EQ(notes.size(), 1);
  EXPECT_EQ(notes.front().step, "whiten");
  EXPECT_TRUE(notes.front().applied);

  const DisabledScope in_float(quantizers(layer));
  EXPECT_LT(error(layer), 1e-3);
}

TEST_F(UsersStep, ChoosesTheCodes) {
  weight = weight.clamp(-3, 3);
  EXPECT_TRUE(quantizers(converted({"floor"})).back()->dequantized().equal((weight * 16).floor() / 16));
}

TEST_F(UsersStep, ThatFailsLeavesTheModelAsItWas) {
  QuantLinear layer = prepared({"whiten", "gptq", "fail"});
  const Tensor before = layer(x);
  EXPECT_REFUSED(calibrate(layer, x.split(32)), "no luck");
  EXPECT_TRUE(layer(x).equal(before));
  EXPECT_THAT(step_notes(layer), testing::IsEmpty());
}

TEST_F(UsersStep, IsSuggestedWhenMisspelt) { EXPECT_REFUSED(prepared({"whitten"}), "whiten"); }

}  // namespace
}  // namespace wrapq
