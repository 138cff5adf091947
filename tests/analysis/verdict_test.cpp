#include "wrapq/analysis/verdict.h"

#include <torch/torch.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "support/refusal.h"
#include "wrapq/analysis/step_summary.h"
#include "wrapq/wrappers/linear.h"

namespace wrapq {
namespace {

using Grade = Verdict::Grade;
using testing::HasSubstr;
using testing::Not;

Verdict language_verdict(double kl, double quantized_perplexity, double margin = 0) {
  return {.sqnr_db = 15,
          .predictions = Verdict::Predictions{kl, 0.9, 100, {{20, quantized_perplexity, margin}}}};
}

TEST(Verdict, GradesALanguageModelByItsWorstMeasure) {
  EXPECT_EQ(language_verdict(0.005, 20.1).grade(), Grade::intact);
  EXPECT_EQ(language_verdict(0.05, 20.1).grade(), Grade::degraded);
  EXPECT_EQ(language_verdict(0.005, 21).grade(), Grade::degraded);
  EXPECT_EQ(language_verdict(0.2, 20.1).grade(), Grade::damaged);
  EXPECT_EQ(language_verdict(0.05, 39).headline(),
            "The model is damaged: its perplexity rose by more than 15%.");
}

TEST(Verdict, ARiseThatMayBeChanceDoesNotCount) {
  EXPECT_EQ(language_verdict(0.005, 21, 0.04).grade(), Grade::intact);
}

TEST(Verdict, GradesOtherModelsBySqnr) {
  EXPECT_EQ(Verdict{.sqnr_db = INFINITY}.grade(), Grade::intact);
  EXPECT_EQ(Verdict{.sqnr_db = 19}.grade(), Grade::degraded);
  EXPECT_EQ(Verdict{.sqnr_db = 9}.grade(), Grade::damaged);
}

TEST(Verdict, NanIsDamageAndNullInJson) {
  EXPECT_EQ((Verdict{.sqnr_db = 40, .non_finite = 1}).grade(), Grade::damaged);
  EXPECT_EQ(Verdict{.sqnr_db = NAN}.grade(), Grade::damaged);
  const auto json = nlohmann::json::parse(language_verdict(NAN, 20).to_json());
  EXPECT_EQ(json["grade"], "damaged");
  EXPECT_TRUE(json["kl"].is_null());
}

TEST(Verdict, MeasuresAModuleAgainstItsFloatSelf) {
  torch::manual_seed(0);
  const torch::nn::Linear original(32, 16);
  QuantLinear layer(original);
  const Tensor x = torch::randn({50, 32});
  Recipe recipe;
  recipe.steps = {};
  prepare(layer, recipe);
  calibrate(layer, {x});
  EXPECT_REFUSED(verdict(layer), "not converted");
  convert(layer);

  const torch::NoGradGuard no_gradients;
  const Tensor expected = x.mm(original->weight.t()) + original->bias;
  const Verdict found = verdict(layer);
  EXPECT_NEAR(found.sqnr_db, 20 * (expected.norm() / (layer(x) - expected).norm()).log10().item<double>(),
              0.01);
  EXPECT_EQ(found.source, Verdict::Source::calibration);
  EXPECT_EQ(found.worst_tensors.at(0).name, "input_quantizer");
  EXPECT_EQ(verdict(layer, {x * 20}).grade(), Grade::damaged);
}

TEST(StepSummary, CountsPlacesAndNamesTheExceptions) {
  const std::string text = summarize_steps({{"rotate", "model", true, "the heads"},
                                            {"gptq", "first", true, "solved"},
                                            {"gptq", "second", false, "rounded plainly, by choice"},
                                            {"promote", "third", true, "input in float"},
                                            {"promote", "fourth", false, "not among the worst"},
                                            {"gptq", "fifth", true, "solved"}});
  EXPECT_THAT(text, HasSubstr("rotate   applied: the heads"));
  EXPECT_THAT(
      text, HasSubstr("gptq     applied at 2, declined at 1\n    rounded plainly, by choice:\n      second"));
  EXPECT_THAT(text, HasSubstr("input in float:\n      third"));
  EXPECT_THAT(text, Not(HasSubstr("fourth")));
}

}  // namespace
}  // namespace wrapq
