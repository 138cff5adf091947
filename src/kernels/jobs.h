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
  /// Whether a GPU's job has one slice, with its scale and zero point in the host's memory.
  bool scale_is_on_host = false;
};

/// GPTQ's inner loop: rounds a block of a weight's columns in order, passing each one's error to the rest.
/// Outputs are independent, and run along the last axis of every matrix so that they fill the vector lanes.
struct Sweep {
  Format format;
  int64_t columns;
  int64_t outputs;
  int64_t candidates;
  const float* start;        // [columns, outputs]: `wanted`, plus the errors passed on by earlier blocks
  const float* wanted;       // [columns, outputs]
  const float* feedback;     // [columns, columns]: at [k, j], the share of j's error that goes to k > j
  const float* costs;        // [columns]: what a squared rounding error costs
  const float* scales;       // [candidates, outputs]
  const float* zero_points;  // [outputs]
  float* values;             // [columns, outputs]: the result under each output's cheapest scale
  float* chosen;             // [outputs]: that scale
};

/// Turns the sums of a product of codes into a Linear's output.
struct Rescaling {
  int64_t rows;
  int64_t columns;             // a multiple of 8
  const void* sums;            // [rows, columns]: int32 if there are `weight_sums`, and else float32
  const int32_t* weight_sums;  // [columns]: of each output's codes, for the zero point to act on
  int32_t input_zero_point;
  float input_scale;
  const float* weight_scale;  // [columns]
  const float* bias;          // [columns], or null
  Destination output;         // [rows, columns]
};

/// The extremes of each slice: ordered keys (statistics.h) while they are collected, then float32 patterns.
struct Bounds {
  int32_t* low;   // [count]
  int32_t* high;  // [count]
  int64_t count;
};

}  // namespace wrapq::kernels
