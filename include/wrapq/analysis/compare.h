#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// How far a quantized output is from the float one.
///
/// Padding is left out, and so are places where both sides hold the same infinity. The metrics are those of
/// the places where both sides are finite, and NaN if there are none.
struct WRAPQ_API Comparison {
  struct Point {
    double expected = 0;
    double actual = 0;
    bool operator==(const Point&) const = default;
  };

  /// A summary box over a scatter plot, under 80 columns, and a line for each further output.
  std::string to_string() const;
  /// A fragment with an inline SVG.
  std::string to_html() const;
  /// The numbers without the points. A metric that is not finite is null.
  std::string to_json() const;

  std::string name;
  /// The peak error to interval ratio, max|actual - expected| / (max expected - min expected). A fraction.
  double peir = 0;
  double mean_abs_diff = 0;
  double max_abs_diff = 0;
  /// Infinite for identical tensors.
  double sqnr_db = 0;
  double cosine = 0;
  /// How many places the metrics cover.
  int64_t elements = 0;
  /// How many places hold NaN, or an infinity that the other side does not.
  int64_t non_finite = 0;
  /// For the plot: a bounded, repeatable sample, with the worst place and the extremes of both sides.
  std::vector<Point> points;
  /// The model's further outputs.
  std::vector<Comparison> others;
};

WRAPQ_API std::ostream& operator<<(std::ostream& stream, const Comparison& comparison);

/// Compares named outputs over any number of batches, in bounded memory.
class WRAPQ_API Comparator {
 public:
  Comparator();
  Comparator(Comparator&&) noexcept;
  Comparator& operator=(Comparator&&) noexcept;
  ~Comparator();

  /// `real`, if given, is a mask over the leading axes that is false or 0 at padding.
  void add(const std::string& name, const Tensor& expected, const Tensor& actual, const Tensor& real = {});
  /// Leads with the output that was added first. Throws if there is none.
  Comparison result() const;

 private:
  struct Output;
  std::vector<Output> outputs_;
};

/// `real` is as for `Comparator::add`.
WRAPQ_API Comparison compare(const Tensor& expected, const Tensor& actual, const Tensor& real = {});

/// Runs both models on every batch. A batch's 2-D `attention_mask` gives the padding of each output that has
/// an entry for every token.
WRAPQ_API Comparison compare(Model& reference, Model& quantized, const BatchSource& data);

}  // namespace wrapq
