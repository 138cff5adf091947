// What the CPU and CUDA kernels are asked to do. Nothing here is checked: the ops do that.
#pragma once

#include "kernels/grids.h"
#include "kernels/layout.h"

namespace wrapq::kernels {

/// How an element is stored. The codes of FP8, FP4 and NF4 are uint8.
enum class Type : uint8_t { float32, float16, bfloat16, int8, uint8, int16, uint16 };

struct Source {
  const void* data;
  Type type;
};

struct Destination {
  void* data;
  Type type;
};

struct Rounding {
  Operation operation;
  Format format;
  Layout layout;
  Source input;               // [layout.size()]
  Destination output;         // [layout.size()], apart from the input
  const float* scale;         // [layout.slices()]
  const int32_t* zero_point;  // [layout.slices()], or null for zeros
};

/// The extremes of each slice: ordered keys (statistics.h) while they are collected, then float32 patterns.
struct Bounds {
  int32_t* low;   // [count]
  int32_t* high;  // [count]
  int64_t count;
};

}  // namespace wrapq::kernels
