// What the CUDA kernels share: each thread takes a pack of neighbouring elements, in vector loads and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels/jobs.h"

namespace wrapq::kernels::cuda {

inline constexpr int kPackSize = 8;  // 16 bytes of float16, the widest load
inline constexpr int kBlockSize = 256;
inline constexpr int kWarpSize = 32;
/// Kernels that end in atomics use only enough threads to fill a large GPU, and each takes many packs.
inline constexpr int64_t kLoopingThreads = 512 * kBlockSize;

template <class T>
struct alignas(sizeof(T) * kPackSize < 16 ? sizeof(T) * kPackSize : 16) Pack {
  T values[kPackSize];
};

/// Whether `count` elements at `data` can move as one vector. A view may start at any element.
template <class T>
__device__ bool is_whole_pack(const T* data, int count) {
  return count == kPackSize && reinterpret_cast<uintptr_t>(data) % alignof(Pack<T>) == 0;
}

/// `count` elements, at least one. The last is repeated to fill the pack.
template <class T>
__device__ Pack<T> load_pack(const T* from, int count) {
  if (is_whole_pack(from, count)) return *reinterpret_cast<const Pack<T>*>(from);
  Pack<T> pack;
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) pack.values[i] = from[at_most(i, count - 1)];
  return pack;
}

template <class T>
__device__ Pack<float> as_floats(const Pack<T>& stored) {
  Pack<float> pack;
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) pack.values[i] = static_cast<float>(stored.values[i]);
  return pack;
}

template <class T>
__device__ Pack<float> load_as(const void* data, int64_t start, int count) {
  return as_floats(load_pack(static_cast<const T*>(data) + start, count));
}

template <class T, class Through = float>
__device__ void store_as(const Pack<float>& pack, void* data, int64_t start, int count) {
  T* to = static_cast<T*>(data) + start;
  Pack<T> stored;
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) stored.values[i] = static_cast<T>(static_cast<Through>(pack.values[i]));
  if (is_whole_pack(to, count)) {
    *reinterpret_cast<Pack<T>*>(to) = stored;
    return;
  }
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) {
    if (i < count) to[i] = stored.values[i];
  }
}

// All threads take the same case, so the switches cost less than a kernel for each type would to compile.

__device__ __forceinline__ Pack<float> load(Source source, int64_t start, int count) {
  switch (source.type) {
    case Type::float32:
      return load_as<float>(source.data, start, count);
    case Type::float16:
      return load_as<__half>(source.data, start, count);
    case Type::bfloat16:
      return load_as<__nv_bfloat16>(source.data, start, count);
    case Type::int8:
      return load_as<int8_t>(source.data, start, count);
    case Type::uint8:
      return load_as<uint8_t>(source.data, start, count);
    case Type::int16:
      return load_as<int16_t>(source.data, start, count);
    default:
      return load_as<uint16_t>(source.data, start, count);
  }
}

__device__ __forceinline__ void store(const Pack<float>& pack, Destination to, int64_t start, int count) {
  switch (to.type) {
    case Type::float32:
      return store_as<float>(pack, to.data, start, count);
    case Type::float16:
      return store_as<__half>(pack, to.data, start, count);
    case Type::bfloat16:
      return store_as<__nv_bfloat16>(pack, to.data, start, count);
    case Type::int8:
    case Type::uint8:
      return store_as<uint8_t, int32_t>(pack, to.data, start, count);
    default:
      return store_as<uint16_t, int32_t>(pack, to.data, start, count);
  }
}

__device__ __forceinline__ int64_t thread_number() { return int64_t{blockIdx.x} * kBlockSize + threadIdx.x; }

/// How many of `size` elements the pack at `start` holds; none past the end.
__device__ __forceinline__ int pack_count(int64_t start, int64_t size) {
  return static_cast<int>(at_least<int64_t>(at_most<int64_t>(size - start, kPackSize), 0));
}

/// Calls `use(pack, count)` for up to `width` elements at every `stride` from `start` until `end`.
template <class T, class Use>
__device__ __forceinline__ void for_each_pack(const T* data, int64_t start, int64_t end, int64_t stride,
                                              int width, Use use) {
  // Memory is kept busy only if each thread waits for several loads at once.
  constexpr int kInFlight = 8 / sizeof(T);
  if (is_whole_pack(data + start, width) && stride % kPackSize == 0) {
    for (; start + (kInFlight - 1) * stride + kPackSize <= end; start += kInFlight * stride) {
      Pack<T> packs[kInFlight];
      WRAPQ_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        packs[i] = *reinterpret_cast<const Pack<T>*>(data + start + i * stride);
      WRAPQ_UNROLL
      for (const Pack<T>& pack : packs) use(as_floats(pack), kPackSize);
    }
  }
  for (; start < end; start += stride) {
    const int count = at_most(pack_count(start, end), width);
    use(load_as<T>(data, start, count), count);
  }
}

/// Calls `use` with the data of a float32, float16 or bfloat16 source, as a pointer of that type.
template <class Use>
void with_floats(Source source, Use use) {
  if (source.type == Type::float16) return use(static_cast<const __half*>(source.data));
  if (source.type == Type::bfloat16) return use(static_cast<const __nv_bfloat16*>(source.data));
  return use(static_cast<const float*>(source.data));
}

inline void check_started(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("wrapq's CUDA kernel did not start: ") + cudaGetErrorString(error) +
                           ". Check the driver, and that CMAKE_CUDA_ARCHITECTURES covers this GPU.");
}

/// Of the current device.
inline int64_t multiprocessors() {
  int device = 0;
  int count = 0;
  check_started(cudaGetDevice(&device));
  check_started(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

/// Queues `kernel` on at least `threads` threads, in whole blocks.
template <int kThreadsInBlock = kBlockSize, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t threads, void* stream, Arguments... arguments) {
  const auto blocks = static_cast<unsigned>(divide_up(threads, kThreadsInBlock));
  kernel<<<blocks, kThreadsInBlock, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check_started(cudaGetLastError());
}

}  // namespace wrapq::kernels::cuda
