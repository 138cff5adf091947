// GPTQ's inner loop: rounds a block of a weight's columns in order, passing each one's error to the rest.
#pragma once

#include <cstdint>

#include "wrapq/kernels/format.h"

namespace wrapq::kernels::cpu {

/// Outputs are independent, and run along the last axis of every matrix so that they fill the vector lanes.
struct Sweep {
  static constexpr int64_t kLanes = 64;

  Format format;
  int64_t columns;
  int64_t outputs;
  int64_t candidates;
  const float* start;   ///< [columns, outputs]: `wanted`, plus the errors passed on by earlier blocks
  const float* wanted;  ///< [columns, outputs]
  const float*
      feedback;         ///< [columns, columns]: how much of column j's error goes to column k > j, at [k, j]
  const float* costs;   ///< [columns]: what a squared rounding error costs
  const float* scales;  ///< [candidates, outputs]
  const float* zero_points;  ///< [outputs]
  float* values;             ///< [columns, outputs]: the result under each output's cheapest scale
  float* chosen;             ///< [outputs]: that scale
};

/// Works on the outputs from `begin` to `end`.
void sweep(const Sweep& job, int64_t begin, int64_t end);

}  // namespace wrapq::kernels::cpu
