#include "kernels/cpu/tile.h"

#include "kernels/cpu/isa.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace wrapq::kernels::cpu {
namespace {

// Float16 is one more small float. The grid's `highest` is the value that its infinity's code would have.
constexpr FloatGrid kFloat16{65536, 0x1p-14F, 10, 15, 0x7BFF, 0x7C00, 0x7E00, 0x8000};

uint16_t bfloat16_of(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t half_to_even = 0x7FFF + ((bits >> 16) & 1);
  return static_cast<uint16_t>((is_nan(value) ? bits | kNanBits : bits + half_to_even) >> 16);
}

template <class From, class To, class Convert>
void convert_elements(const From* __restrict from, To* __restrict to, int64_t count, Convert convert) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert(from[i]);
}

template <class From, class To, class Convert>
void convert_tile(const From* from, To* to, int64_t count, Convert convert) {
  vectorized([=] { convert_elements(from, to, count, convert); });
}

// These two convert whole vectors with F16C, which compilers do not pick themselves, and say how far they
// got.
#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] int64_t widen_with_f16c(const uint16_t* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  return i;
}

[[gnu::target("avx2,f16c")]] int64_t narrow_with_f16c(const float* from, uint16_t* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  return i;
}
#endif

void widen_float16(const uint16_t* from, float* to, int64_t count) {
  int64_t done = 0;
#ifdef __x86_64__
  if (active_isa() != Isa::baseline) done = widen_with_f16c(from, to, count);
#endif
  convert_elements(from + done, to + done, count - done,
                   [](uint16_t bits) { return kFloat16.decode(bits, 0); });
}

void narrow_float16(const float* from, uint16_t* to, int64_t count) {
  int64_t done = 0;
#ifdef __x86_64__
  if (active_isa() != Isa::baseline) done = narrow_with_f16c(from, to, count);
#endif
  convert_elements(from + done, to + done, count - done,
                   [](float value) { return static_cast<uint16_t>(kFloat16.encode(value, 0)); });
}

template <class Code>
void widen_codes(const void* data, int64_t start, float* to, int64_t count) {
  convert_tile(static_cast<const Code*>(data) + start, to, count,
               [](Code code) { return static_cast<float>(code); });
}

// Signed and unsigned codes of one width have the same low bits.
template <class Code>
void narrow_codes(const float* from, void* data, int64_t start, int64_t count) {
  convert_tile(from, static_cast<Code*>(data) + start, count,
               [](float code) { return static_cast<Code>(static_cast<int32_t>(code)); });
}

}  // namespace

const float* Tile::load(Source source, int64_t start, int64_t count) {
  float* to = values_.data();
  switch (source.type) {
    case Type::float32:
      return static_cast<const float*>(source.data) + start;
    case Type::float16:
      widen_float16(static_cast<const uint16_t*>(source.data) + start, to, count);
      break;
    case Type::bfloat16:
      convert_tile(static_cast<const uint16_t*>(source.data) + start, to, count,
                   [](uint32_t bits) { return float_of(bits << 16); });
      break;
    case Type::int8:
      widen_codes<int8_t>(source.data, start, to, count);
      break;
    case Type::uint8:
      widen_codes<uint8_t>(source.data, start, to, count);
      break;
    case Type::int16:
      widen_codes<int16_t>(source.data, start, to, count);
      break;
    case Type::uint16:
      widen_codes<uint16_t>(source.data, start, to, count);
      break;
  }
  return to;
}

void Tile::store(Destination destination, int64_t start, int64_t count) const {
  const float* from = values_.data();
  switch (destination.type) {
    case Type::float32:
      return;
    case Type::float16:
      return narrow_float16(from, static_cast<uint16_t*>(destination.data) + start, count);
    case Type::bfloat16:
      return convert_tile(from, static_cast<uint16_t*>(destination.data) + start, count,
                          [](float value) { return bfloat16_of(value); });
    case Type::int8:
    case Type::uint8:
      return narrow_codes<uint8_t>(from, destination.data, start, count);
    case Type::int16:
    case Type::uint16:
      return narrow_codes<uint16_t>(from, destination.data, start, count);
  }
}

}  // namespace wrapq::kernels::cpu
