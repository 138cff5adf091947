#pragma once

#include <cstdint>

#include "wrapq/kernels/format.h"

namespace wrapq::kernels::cpu {

/// Finds for each group of a matrix the symmetric scale that leaves the least squared error.
struct ScaleSearch {
  Format format;
  /// A grid that reaches further on one side can then be turned to face a group's peak.
  bool may_be_negative = false;
  int64_t columns = 0;
  int64_t group = 0;
  const float* values = nullptr;
  /// [rows, groups]. A group of zeros gets 0.
  float* scales = nullptr;
};

void search_scales(const ScaleSearch& job, int64_t first_row, int64_t end_row);

}  // namespace wrapq::kernels::cpu
