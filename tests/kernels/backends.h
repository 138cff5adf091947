// Runs a test on each instruction set and on the GPU.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"

#ifdef WRAPQ_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace wrapq::kernels {

class OnEachBackend : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    for (const cpu::Isa isa : cpu::kIsas) {
      if (GetParam() != name_of(isa)) continue;
      if (!is_supported(isa)) GTEST_SKIP() << "this CPU lacks " << GetParam();
      return force_isa(isa);
    }
    if (has_gpu()) return;
    const char* required = std::getenv("WRAPQ_REQUIRE_GPU");
    ASSERT_STRNE(required, "1") << "WRAPQ_REQUIRE_GPU=1, but there is no GPU or the build has no CUDA";
    GTEST_SKIP() << "no GPU";
  }

  /// Where the kernels find `values`. What they write there is back in `values` after `run`.
  template <class T>
  T* place(std::vector<T>& values) {
#ifdef WRAPQ_WITH_CUDA
    if (on_gpu()) {
      const std::span bytes = std::as_writable_bytes(std::span(values));
      void* device = nullptr;
      EXPECT_EQ(cudaMalloc(&device, bytes.size()), cudaSuccess);
      EXPECT_EQ(cudaMemcpy(device, bytes.data(), bytes.size(), cudaMemcpyHostToDevice), cudaSuccess);
      copies_.push_back({bytes, device});
      return static_cast<T*>(device);
    }
#endif
    return values.data();
  }

  /// Calls `whole(stream)` on the GPU. On the CPU calls `part(begin, end)` on three uneven parts, as threads
  /// would.
  template <class Part, class Whole>
  void run(int64_t size, Part part, [[maybe_unused]] Whole whole) {
#ifdef WRAPQ_WITH_CUDA
    if (on_gpu()) {
      whole(nullptr);
      for (const auto& [bytes, device] : copies_) {
        EXPECT_EQ(cudaMemcpy(bytes.data(), device, bytes.size(), cudaMemcpyDeviceToHost), cudaSuccess);
        EXPECT_EQ(cudaFree(device), cudaSuccess);
      }
      return copies_.clear();
    }
#endif
    const int64_t first_cut = size / 28 * 4;
    const int64_t second_cut = size / 12 * 4;
    part(0, first_cut);
    part(first_cut, second_cut);
    part(second_cut, size);
  }

  static bool on_gpu() { return GetParam() == "cuda"; }

 private:
  static bool has_gpu() {
    int devices = 0;
#ifdef WRAPQ_WITH_CUDA
    if (cudaGetDeviceCount(&devices) != cudaSuccess) return false;
#endif
    return devices > 0;
  }

  struct DeviceCopy {
    std::span<std::byte> bytes;
    void* device;
  };
  std::vector<DeviceCopy> copies_;
};

#define WRAPQ_ON_EACH_BACKEND(Suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("baseline", "avx2", "avx512", "cuda"), \
                           [](const auto& backend) { return backend.param; })

/// Every granularity, with sizes that end within a vector, a tile and a group.
inline const std::vector<Layout> kLayouts{
    {1, 1, 1, 1},           {1, 5003, 1, 5003}, {37, 131, 37, 131}, {60, 9, 20, 9},
    {7 * 1500, 1, 1500, 1}, {303, 1, 3, 1},     {9, 77, 1, 1},      {12, 50, 4, 1},
    {21, 160, 21, 16},      {10, 301, 10, 32},  {12, 200, 3, 128},  {3, 2500, 3, 2500},
    {5, 7, 5, 2},           {4800, 1, 16, 1},   {4, 4200, 2, 4200}, {200 * 264, 1, 264, 1}};

inline int64_t slice_at(const Layout& layout, int64_t position) {
  const int64_t groups = (layout.columns + layout.group - 1) / layout.group;
  return position / layout.columns % layout.scale_rows * groups + position % layout.columns / layout.group;
}

}  // namespace wrapq::kernels
