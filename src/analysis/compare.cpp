#include "wrapq/analysis/compare.h"

#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/error_tally.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

bool covers_leading_axes(const Tensor& mask, const Tensor& x) {
  return mask.dim() <= x.dim() && mask.sizes() == x.sizes().slice(0, mask.dim());
}

void check_comparable(const std::string& name, const Tensor& expected, const Tensor& actual,
                      const Tensor& real) {
  if (!expected.defined() || !actual.defined())
    fail("compare: '{}' needs two tensors, and one is undefined.", name);
  if (expected.is_complex() || actual.is_complex()) {
    fail("compare: '{}' is complex, and the metrics need real values. Pass view_as_real of both sides.",
         name);
  }
  if (expected.sizes() != actual.sizes()) {
    fail("compare: '{}' has the shape {} in float but {} quantized. Give both sides the same input.", name,
         expected.sizes().vec(), actual.sizes().vec());
  }
  if (real.defined() && !covers_leading_axes(real, expected)) {
    fail("compare: the mask of '{}' must have the leading axes of {}, not the shape {}.", name,
         expected.sizes().vec(), real.sizes().vec());
  }
}

/// The batch's padding mask, if `output` has an entry for each of its tokens.
Tensor real_tokens_of(const Batch& batch, const Tensor& output) {
  const auto found = batch.kwargs.find("attention_mask");
  if (found == batch.kwargs.end() || !found->second.defined() || !output.defined()) return {};
  const auto& mask = found->second;
  return mask.dim() == 2 && covers_leading_axes(mask, output) ? mask : Tensor();
}

}  // namespace

struct Comparator::Output {
  std::string name;
  ErrorTally tally;
};

Comparator::Comparator() = default;
Comparator::Comparator(Comparator&&) noexcept = default;
Comparator& Comparator::operator=(Comparator&&) noexcept = default;
Comparator::~Comparator() = default;

void Comparator::add(const std::string& name, const Tensor& expected, const Tensor& actual,
                     const Tensor& real) {
  check_comparable(name, expected, actual, real);
  auto output = std::ranges::find(outputs_, name, &Output::name);
  if (output == outputs_.end()) output = outputs_.insert(output, {name, {}});
  output->tally.add(expected, actual, real);
}

Comparison Comparator::result() const {
  if (outputs_.empty())
    fail("compare: there is nothing to compare. Give at least one batch with a float output.");
  auto first = outputs_.front().tally.comparison(outputs_.front().name);
  for (size_t i = 1; i < outputs_.size(); ++i)
    first.others.push_back(outputs_[i].tally.comparison(outputs_[i].name));
  return first;
}

Comparison compare(const Tensor& expected, const Tensor& actual, const Tensor& real) {
  Comparator comparator;
  comparator.add("output", expected, actual, real);
  return comparator.result();
}

Comparison compare(Model& reference, Model& quantized, const BatchSource& data) {
  if (!data) fail("compare: two models need data to run on. Give at least one batch.");
  const c10::NoGradGuard no_grad;
  Comparator comparator;
  while (const auto batch = data()) {
    const auto expected = reference.run(*batch);
    const auto actual = quantized.run(*batch);
    if (expected.size() != actual.size()) {
      fail(
          "compare: the float model gives {} outputs and the quantized one {}. Compare a model with its own "
          "quantized copy.",
          expected.size(), actual.size());
    }
    for (size_t i = 0; i < expected.size(); ++i) {
      const auto name = i == 0 ? std::string("output") : fmt::format("output {}", i);
      comparator.add(name, expected[i], actual[i], real_tokens_of(*batch, expected[i]));
    }
  }
  return comparator.result();
}

}  // namespace wrapq
