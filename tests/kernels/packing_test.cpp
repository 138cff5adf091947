#include <random>

#include "backends.h"

namespace wrapq::kernels {
namespace {

class PackingKernel : public OnEachBackend {
 protected:
  void check(int bits, bool is_signed, int64_t size) {
    std::mt19937 random(size);
    std::vector<uint8_t> codes(size);
    std::vector<uint8_t> expected((size * bits + 7) / 8);
    for (int64_t i = 0; i < size; ++i) {
      const int code = static_cast<int>(random() % (1 << bits)) - (is_signed ? 1 << (bits - 1) : 0);
      codes[i] = static_cast<uint8_t>(code);
      for (int bit = 0; bit < bits; ++bit) {
        expected[(i * bits + bit) / 8] |= ((code >> bit) & 1) << ((i * bits + bit) % 8);
      }
    }
    std::vector<uint8_t> packed(expected.size(), 0xFF);
    std::vector<uint8_t> unpacked(size);
    const uint8_t* from = place(codes);
    uint8_t* bytes = place(packed);
    uint8_t* to = place(unpacked);
    run(
        size,
        [&](int64_t begin, int64_t end) {
          cpu::pack(from, bytes, bits, begin, end);
          cpu::unpack(bytes, to, bits, is_signed, begin, end);
        },
        [&](auto stream) {
          cuda::pack(from, bytes, bits, size, stream);
          cuda::unpack(bytes, to, bits, is_signed, size, stream);
        });
    EXPECT_EQ(packed, expected);
    EXPECT_EQ(unpacked, codes);
  }
};

TEST_P(PackingKernel, PutsTheFirstCodeInTheLowestBits) {
  for (const int bits : {2, 4}) {
    for (const int64_t size : {1, 2, 3, 4, 5, 127, 2050, 4099}) {
      check(bits, false, size);
      check(bits, true, size);
    }
  }
}

WRAPQ_ON_EACH_BACKEND(PackingKernel);

}  // namespace
}  // namespace wrapq::kernels
