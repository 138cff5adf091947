// ONNX's packing of 2- and 4-bit codes, for the CPU and the GPU: the first code in a byte's lowest bits.
#pragma once

#include "kernels/bits.h"

namespace wrapq::kernels {

/// One byte from `count` codes, at most 8 / bits.
WRAPQ_PORTABLE uint8_t pack_byte(const uint8_t* codes, int count, int bits) {
  int byte = 0;
  for (int i = 0; i < count; ++i) byte |= (codes[i] & ((1 << bits) - 1)) << (i * bits);
  return static_cast<uint8_t>(byte);
}

/// The code at `place` in `byte`, as the pattern of an int8 if `is_signed`.
WRAPQ_PORTABLE uint8_t unpack_code(uint8_t byte, int place, int bits, bool is_signed) {
  const auto sign = static_cast<uint8_t>(static_cast<int>(is_signed) << (bits - 1));
  const auto code = static_cast<uint8_t>((byte >> (place * bits)) & ((1 << bits) - 1));
  return static_cast<uint8_t>((code ^ sign) - sign);
}

}  // namespace wrapq::kernels
