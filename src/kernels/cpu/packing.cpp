#include "kernels/packing.h"

#include "kernels/cpu/isa.h"
#include "kernels/cpu/kernels.h"

namespace wrapq::kernels::cpu {
namespace {

template <int kBits>
void pack_bytes(const uint8_t* __restrict codes, uint8_t* __restrict packed, int64_t count) {
  constexpr int kPerByte = 8 / kBits;
  const int64_t whole = count / kPerByte;
  for (int64_t i = 0; i < whole; ++i) packed[i] = pack_byte(codes + i * kPerByte, kPerByte, kBits);
  if (const auto rest = static_cast<int>(count % kPerByte)) {
    packed[whole] = pack_byte(codes + whole * kPerByte, rest, kBits);
  }
}

template <int kBits>
void unpack_bytes(const uint8_t* __restrict packed, uint8_t* __restrict codes, int64_t count,
                  bool is_signed) {
  constexpr int kPerByte = 8 / kBits;
  const int64_t whole = count / kPerByte;
  for (int64_t i = 0; i < whole; ++i) {
    for (int place = 0; place < kPerByte; ++place) {
      codes[i * kPerByte + place] = unpack_code(packed[i], place, kBits, is_signed);
    }
  }
  for (int place = 0; place < count % kPerByte; ++place) {
    codes[whole * kPerByte + place] = unpack_code(packed[whole], place, kBits, is_signed);
  }
}

}  // namespace

void pack(const uint8_t* codes, uint8_t* packed, int bits, int64_t begin, int64_t end) {
  vectorized([=] {
    if (bits == 2) return pack_bytes<2>(codes + begin, packed + begin / 4, end - begin);
    return pack_bytes<4>(codes + begin, packed + begin / 2, end - begin);
  });
}

void unpack(const uint8_t* packed, uint8_t* codes, int bits, bool is_signed, int64_t begin, int64_t end) {
  vectorized([=] {
    if (bits == 2) return unpack_bytes<2>(packed + begin / 4, codes + begin, end - begin, is_signed);
    return unpack_bytes<4>(packed + begin / 2, codes + begin, end - begin, is_signed);
  });
}

}  // namespace wrapq::kernels::cpu
