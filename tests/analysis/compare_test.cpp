#include "wrapq/analysis/compare.h"

#include <ATen/ATen.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/refusal.h"

namespace wrapq {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::Not;

void expect_metrics_of(const Comparison& found, const Tensor& expected, const Tensor& actual) {
  const auto x = expected.to(at::kDouble).flatten();
  const auto y = actual.to(at::kDouble).flatten();
  const auto expect_near = [](double value, const Tensor& formula) {
    EXPECT_NEAR(value / formula.item<double>(), 1, 1e-10);
  };
  expect_near(found.peir, (y - x).abs().max() / (x.max() - x.min()));
  expect_near(found.mean_abs_diff, (y - x).abs().mean());
  expect_near(found.max_abs_diff, (y - x).abs().max());
  expect_near(found.sqnr_db, 20 * (x.norm() / (y - x).norm()).log10());
  expect_near(found.cosine, x.dot(y) / x.norm() / y.norm());
  EXPECT_EQ(found.elements, x.numel());
}

std::vector<std::string> report_lines(const Comparison& comparison) {
  std::stringstream text;
  text << comparison;
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

int64_t columns_of(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

class FunctionModel : public Model {
 public:
  explicit FunctionModel(std::function<std::vector<Tensor>(const Tensor&)> forward)
      : forward_(std::move(forward)) {}
  std::vector<Site*> sites() override { return {}; }
  std::vector<Layer*> layers() override { return {}; }
  std::vector<Tensor> run(const Batch& batch) override { return forward_(batch.args.at(0)); }
  std::shared_ptr<Preparation> preparation() override { return nullptr; }
  void set_preparation(std::shared_ptr<Preparation> /*preparation*/) override {}

 private:
  std::function<std::vector<Tensor>(const Tensor&)> forward_;
};

class Compare : public testing::Test {
 protected:
  Compare() {
    at::manual_seed(0);
    x = at::randn({6, 7, 5003});
    y = x + 0.05 * at::randn_like(x);
    real = at::rand({6, 7}) > 0.3;
  }

  Tensor x;
  Tensor y;
  Tensor real;
};

TEST_F(Compare, MatchesTheFormulasInAnyTypeAndLayout) {
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kInt}) {
    const auto strided = y.permute({2, 0, 1}).contiguous().permute({1, 2, 0}).to(dtype);
    expect_metrics_of(compare(x, strided), x, strided);
  }
}

TEST_F(Compare, LeavesOutPadding) {
  const auto found = compare(x, y.masked_fill(~real.unsqueeze(2), NAN), real.to(at::kLong));
  expect_metrics_of(found, x.index({real}), y.index({real}));
  EXPECT_EQ(found.non_finite, 0);
  EXPECT_EQ(found.points, compare(x.index({real}), y.index({real})).points);
}

TEST_F(Compare, CountsWhatIsNotFinite) {
  const auto found = compare(at::tensor({0.0F, 4.0F, -INFINITY, INFINITY, NAN, 1.0F, 9.0F}),
                             at::tensor({1.0F, 4.0F, -INFINITY, -INFINITY, NAN, NAN, INFINITY}));
  EXPECT_EQ(found.non_finite, 4);
  EXPECT_EQ(found.peir, 0.25);
  EXPECT_EQ(found.points.size(), 2);
  EXPECT_THAT(found.to_string(), HasSubstr("4 of 6"));
}

TEST_F(Compare, HandlesIdenticalConstantAndEmptyTensors) {
  for (const auto& same : {x, at::zeros({3}), at::scalar_tensor(2)}) {
    const auto found = compare(same, same);
    EXPECT_THAT((std::array{found.peir, found.sqnr_db, found.cosine}), testing::ElementsAre(0, INFINITY, 1));
  }
  const auto from_zero = compare(at::zeros({3}), at::ones({3}));
  EXPECT_THAT((std::array{from_zero.peir, from_zero.sqnr_db, from_zero.cosine}),
              testing::ElementsAre(INFINITY, -INFINITY, 0));
  for (const auto& nothing :
       {compare(at::zeros({0}), at::zeros({0})), compare(x, y, real * 0), compare(x, y * NAN)}) {
    EXPECT_TRUE(std::isnan(nothing.peir));
    EXPECT_THAT(nothing.to_string(), HasSubstr("n/a"));
  }
}

TEST_F(Compare, RefusesWhatDoesNotMatch) {
  EXPECT_REFUSED(compare(x, y[0]), "[6, 7, 5003] in float but [7, 5003] quantized");
  EXPECT_REFUSED(compare(x, y, real.t()), "not the shape [7, 6]");
  EXPECT_REFUSED(compare(x, Tensor()), "undefined");
  EXPECT_REFUSED(Comparator().result(), "nothing to compare");
}

TEST_F(Compare, AccumulatesWithABoundedSampleThatHoldsTheExtremes) {
  x[4][2][77] = 0.5;
  y[4][2][77] = -2.5;
  Comparator comparator;
  for (int64_t i = 0; i < x.size(0); ++i) comparator.add("logits", x[i], y[i]);
  const auto found = comparator.result();
  expect_metrics_of(found, x, y);
  EXPECT_EQ(found.points, compare(x, y).points);
  EXPECT_THAT(found.points.size(), testing::AllOf(testing::Ge(999), testing::Le(2005)));
  for (const auto& place : {(y - x).abs().argmax(), x.argmin(), x.argmax(), y.argmin(), y.argmax()}) {
    EXPECT_THAT(found.points,
                Contains(Comparison::Point{x.take(place).item<double>(), y.take(place).item<double>()}));
  }
}

TEST_F(Compare, SamplesEveryChannel) {
  const auto channels = at::arange(64.0).repeat({4096});
  std::set<double> seen;
  for (const auto& point : compare(channels, channels).points) seen.insert(point.expected);
  EXPECT_EQ(seen.size(), 64);
}

TEST_F(Compare, RunsModelsAndMasksOutputsByToken) {
  FunctionModel reference([](const Tensor& in) { return std::vector{in, in.sum(1)}; });
  FunctionModel rounded([](const Tensor& in) { return std::vector{in.round(), in.sum(1).round()}; });
  const std::vector<Batch> batches(1, Batch({x}, {{"attention_mask", real.to(at::kLong)}}));
  const auto found = compare(reference, rounded, batch_source(batches));
  expect_metrics_of(found, x.index({real}), x.index({real}).round());
  ASSERT_EQ(found.others.size(), 1);
  expect_metrics_of(found.others[0], x.sum(1), x.sum(1).round());
  FunctionModel fewer([](const Tensor& in) { return std::vector{in}; });
  EXPECT_REFUSED(compare(reference, fewer, batch_source(batches)), "gives 2 outputs");
}

TEST(ComparisonReport, ShowsTheBoxAndPutsPointsWhereTheyBelong) {
  const auto lines = report_lines(compare(at::tensor({0.0F, 4.0F}), at::tensor({1.0F, 4.0F})));
  EXPECT_THAT(lines[0], HasSubstr("Quantization Error Summary"));
  EXPECT_THAT(lines[1], testing::ContainsRegex(R"(Mean \|diff\| +0.500000)"));
  EXPECT_THAT(lines[2], testing::ContainsRegex("PEIR +25.0000 %"));
  EXPECT_THAT(lines[3], testing::ContainsRegex("SQNR +12.04 dB"));
  EXPECT_THAT(lines[4], testing::ContainsRegex("Cosine +0.970143"));
  for (size_t i = 1; i < 6; ++i) EXPECT_EQ(columns_of(lines[i]), columns_of(lines[0]));
  EXPECT_THAT(lines, Contains(testing::AllOf(testing::StartsWith("4 ┤"), testing::EndsWith("·•"))));
  EXPECT_THAT(lines, Contains(testing::StartsWith("1 ┤• ")));
  EXPECT_THAT(lines, Contains(testing::StartsWith("0 ┤·")));
}

TEST(ComparisonReport, StaysUnder80Columns) {
  const auto steps = at::linspace(-1, 1, 50, at::kDouble);
  for (const auto& x :
       {steps, steps * 1e-300, steps * 1e150, (steps * 1e-7 - 1.234567) * 1e-120, steps * 0 + 5}) {
    Comparator comparator;
    comparator.add(std::string(200, 'a'), x, x.flip(0));
    comparator.add(std::string(200, 'b'), x, x * 1e9);
    for (const auto& line : report_lines(comparator.result())) EXPECT_LT(columns_of(line), 80) << line;
  }
}

TEST(ComparisonReport, EscapesNamesInHtmlAndJson) {
  const auto x = at::tensor({0.0F, 4.0F});
  Comparator comparator;
  comparator.add("<b>\"&", x, x + 1);
  comparator.add("same", x, x);
  const auto html = comparator.result().to_html();
  EXPECT_THAT(html,
              testing::AllOf(HasSubstr("&lt;b&gt;&quot;&amp;"), Not(HasSubstr("<b>")), HasSubstr("<circle")));
  const auto json = nlohmann::json::parse(comparator.result().to_json());
  EXPECT_EQ(json["name"], "<b>\"&");
  EXPECT_EQ(json["peir"], 0.25);
  EXPECT_TRUE(json["others"][0].at("sqnr_db").is_null());
}

}  // namespace
}  // namespace wrapq
