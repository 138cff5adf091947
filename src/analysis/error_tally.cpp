#include "analysis/error_tally.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>

namespace wrapq {
namespace {

/// Elements that one task sums. It is fixed, so that sums are taken in one order on any number of threads.
constexpr int64_t kTallyChunk = 1 << 16;
constexpr int64_t kSampledPoints = 2000;

/// SplitMix64's finalizer, which gives each place a fixed pseudo-random key.
uint64_t scrambled(uint64_t n) {
  n = (n ^ (n >> 30)) * 0xbf58476d1ce4e5b9;
  n = (n ^ (n >> 27)) * 0x94d049bb133111eb;
  return n ^ (n >> 31);
}

/// The place that is sampled in a run of `stride`, a power of two. It is random, since a fixed offset could
/// meet the same channel every time, and it is also the place sampled in its half of the run.
int64_t sampled_place(int64_t run, int64_t stride) {
  int64_t place = run * stride;
  for (int64_t half = stride / 2; half > 0; half /= 2) {
    if ((scrambled(place + half) & 1) != 0) place += half;
  }
  return place;
}

std::vector<int64_t> real_rows(const Tensor& real) {
  if (!real.defined()) return {0};
  const auto rows = real.cpu().flatten().nonzero().contiguous();
  const auto* first = rows.const_data_ptr<int64_t>();
  return {first, first + rows.numel()};
}

}  // namespace

inline void ErrorSums::add(double expected, double actual) {
  const double diff = std::abs(actual - expected);
  if (!std::isfinite(diff)) [[unlikely]] {
    if (expected != actual) ++non_finite;
    return;
  }
  ++elements;
  abs_diff += diff;
  noise += diff * diff;
  signal += expected * expected;
  product += expected * actual;
  actual_energy += actual * actual;
  const Comparison::Point point{expected, actual};
  worst.offer(diff, point);
  highest_expected.offer(expected, point);
  highest_actual.offer(actual, point);
  lowest_expected.offer(-expected, point);
  lowest_actual.offer(-actual, point);
}

void ErrorSums::add(const ErrorSums& other) {
  elements += other.elements;
  non_finite += other.non_finite;
  abs_diff += other.abs_diff;
  noise += other.noise;
  signal += other.signal;
  product += other.product;
  actual_energy += other.actual_energy;
  for (const auto record : kRecords) (this->*record).offer((other.*record).value, (other.*record).point);
}

void PointSample::add(int64_t count, const std::function<Comparison::Point(int64_t)>& point_at) {
  const auto end = seen_ + count;
  while (end > stride_ * kSampledPoints) stride_ *= 2;
  std::erase_if(picks_,
                [&](const Pick& pick) { return sampled_place(pick.place / stride_, stride_) != pick.place; });
  for (int64_t run = seen_ / stride_; run * stride_ < end; ++run) {
    const auto place = sampled_place(run, stride_);
    if (place >= seen_ && place < end) picks_.push_back({place, point_at(place - seen_)});
  }
  seen_ = end;
}

std::vector<Comparison::Point> PointSample::points() const {
  std::vector<Comparison::Point> points;
  for (const auto& pick : picks_) {
    if (std::isfinite(pick.point.actual - pick.point.expected)) points.push_back(pick.point);
  }
  return points;
}

template <class T>
void ErrorTally::add_rows(const Tensor& expected, const Tensor& actual, const std::vector<int64_t>& rows,
                          int64_t width) {
  const auto dense = [](const Tensor& x) {
    return x.detach().to(at::kCPU, c10::CppTypeToScalarType<T>()).resolve_neg().contiguous();
  };
  const auto left = dense(expected);
  const auto right = dense(actual);
  const T* x = left.template const_data_ptr<T>();
  const T* y = right.template const_data_ptr<T>();
  // Places are counted without the padding.
  const int64_t places = std::ssize(rows) * width;
  const auto offset_of = [&](int64_t place) { return rows[place / width] * width + place % width; };

  std::vector<ErrorSums> chunks((places + kTallyChunk - 1) / kTallyChunk);
  const auto sum_chunk = [&](int64_t chunk) {
    ErrorSums sums;
    const auto end = std::min(places, (chunk + 1) * kTallyChunk);
    for (int64_t place = chunk * kTallyChunk; place < end;) {
      const auto first = offset_of(place);
      const auto count = std::min(width - place % width, end - place);
      for (int64_t i = first; i < first + count; ++i) sums.add(x[i], y[i]);
      place += count;
    }
    return sums;
  };
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) chunks[chunk] = sum_chunk(chunk);
  });
  for (const auto& chunk : chunks) sums_.add(chunk);

  sample_.add(places,
              [&](int64_t place) { return Comparison::Point{x[offset_of(place)], y[offset_of(place)]}; });
}

void ErrorTally::add(const Tensor& expected, const Tensor& actual, const Tensor& real) {
  if (expected.numel() == 0) return;
  const auto width = expected.numel() / (real.defined() ? real.numel() : 1);
  const auto fits_float = [](const Tensor& x) {
    return x.is_floating_point() && x.itemsize() <= sizeof(float);
  };
  if (fits_float(expected) && fits_float(actual)) {
    add_rows<float>(expected, actual, real_rows(real), width);
  } else {
    add_rows<double>(expected, actual, real_rows(real), width);
  }
}

Comparison ErrorTally::comparison(const std::string& name) const {
  Comparison result{.name = name, .elements = sums_.elements, .non_finite = sums_.non_finite};
  if (sums_.elements == 0) {
    result.peir = result.mean_abs_diff = result.max_abs_diff = result.sqnr_db = result.cosine =
        std::numeric_limits<double>::quiet_NaN();
    return result;
  }
  const bool identical = sums_.worst.value == 0;
  const double norms = std::sqrt(sums_.signal) * std::sqrt(sums_.actual_energy);
  result.max_abs_diff = sums_.worst.value;
  result.mean_abs_diff = sums_.abs_diff / static_cast<double>(sums_.elements);
  // A constant has no interval, so any error in it makes the ratio infinite.
  result.peir =
      identical ? 0 : sums_.worst.value / (sums_.highest_expected.value + sums_.lowest_expected.value);
  result.sqnr_db =
      identical ? std::numeric_limits<double>::infinity() : 10 * std::log10(sums_.signal / sums_.noise);
  if (identical) {
    result.cosine = 1;
  } else if (norms > 0) {
    result.cosine = std::clamp(sums_.product / norms, -1.0, 1.0);
  }

  result.points = sample_.points();
  for (const auto record : ErrorSums::kRecords) {
    const auto point = (sums_.*record).point;
    if (std::ranges::count(result.points, point) == 0) result.points.push_back(point);
  }
  return result;
}

}  // namespace wrapq
