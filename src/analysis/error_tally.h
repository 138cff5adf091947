#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "wrapq/analysis/compare.h"

namespace wrapq {

/// The sums and extremes over some pairs of values, from which every metric follows.
struct ErrorSums {
  /// The greatest of some measure, and the first pair that had it.
  struct Record {
    void offer(double candidate, Comparison::Point at) {
      if (candidate > value) *this = {candidate, at};
    }

    double value = -std::numeric_limits<double>::infinity();
    Comparison::Point point;
  };

  void add(double expected, double actual);
  void add(const ErrorSums& other);

  int64_t elements = 0;
  int64_t non_finite = 0;
  double abs_diff = 0;
  double noise = 0;
  double signal = 0;
  double product = 0;
  double actual_energy = 0;
  Record worst;
  Record highest_expected;
  Record highest_actual;
  /// Their values are negated.
  Record lowest_expected;
  Record lowest_actual;
  static constexpr std::array kRecords{&ErrorSums::worst, &ErrorSums::highest_expected,
                                       &ErrorSums::highest_actual, &ErrorSums::lowest_expected,
                                       &ErrorSums::lowest_actual};
};

/// A repeatable sample of a stream of pairs, which reads only those that it may keep.
class PointSample {
 public:
  void add(int64_t count, const std::function<Comparison::Point(int64_t)>& point_at);
  /// The finite pairs.
  std::vector<Comparison::Point> points() const;

 private:
  struct Pick {
    int64_t place;
    Comparison::Point point;
  };

  /// One place in each run of `stride_`, which doubles as the stream grows.
  std::vector<Pick> picks_;
  int64_t stride_ = 1;
  int64_t seen_ = 0;
};

/// All that a comparison keeps of one output. The result does not depend on the number of threads.
class ErrorTally {
 public:
  /// The shapes have been checked.
  void add(const Tensor& expected, const Tensor& actual, const Tensor& real);
  Comparison comparison(const std::string& name) const;

 private:
  template <class T>
  void add_rows(const Tensor& expected, const Tensor& actual, const std::vector<int64_t>& rows,
                int64_t width);

  ErrorSums sums_;
  PointSample sample_;
};

}  // namespace wrapq
