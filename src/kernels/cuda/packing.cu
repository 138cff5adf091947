#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"
#include "kernels/packing.h"

namespace wrapq::kernels::cuda {
namespace {

__global__ void pack_bytes(const uint8_t* codes, uint8_t* packed, int bits, int64_t size) {
  const int per_byte = 8 / bits;
  const int64_t start = thread_number() * per_byte;
  if (start >= size) return;
  packed[thread_number()] = pack_byte(codes + start, at_most(pack_count(start, size), per_byte), bits);
}

__global__ void unpack_packs(const uint8_t* packed, uint8_t* codes, int bits, bool is_signed, int64_t size) {
  const int64_t start = thread_number() * kPackSize;
  const int count = pack_count(start, size);
  if (count == 0) return;
  const uint8_t* bytes = packed + start * bits / 8;
  Pack<float> pack;
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) {
    const int bit = at_most(i, count - 1) * bits;
    pack.values[i] = unpack_code(bytes[bit / 8] >> bit % 8, 0, bits, is_signed);
  }
  store_as<uint8_t>(pack, codes, start, count);
}

}  // namespace

void pack(const uint8_t* codes, uint8_t* packed, int bits, int64_t size, void* stream) {
  launch(pack_bytes, divide_up(size, 8 / bits), stream, codes, packed, bits, size);
}

void unpack(const uint8_t* packed, uint8_t* codes, int bits, bool is_signed, int64_t size, void* stream) {
  launch(unpack_packs, divide_up(size, kPackSize), stream, packed, codes, bits, is_signed, size);
}

}  // namespace wrapq::kernels::cuda
