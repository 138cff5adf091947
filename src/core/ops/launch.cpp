#include "core/ops/launch.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/statistics.h"
#include "wrapq/core/error.h"

#ifdef WRAPQ_WITH_CUDA
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace wrapq::ops {
namespace {

namespace cpu = kernels::cpu;
namespace cuda = kernels::cuda;

static_assert(kHistogramBins == kernels::kBins);

// The fewest elements that pay for waking a thread, and for adding up its own histogram.
constexpr int64_t kElementsPerThread = 1 << 15;
constexpr int64_t kElementsPerHistogram = 1 << 17;
// Threads share no cache line of the output, and no byte of packed codes.
constexpr int64_t kSplitAlignment = 256;

/// Calls `queue(stream)`. Being a generic lambda, it names no CUDA kernel to the linker unless it is called.
template <class Queue>
void on_gpu(at::Device device, [[maybe_unused]] Queue queue) {
#ifdef WRAPQ_WITH_CUDA
  const c10::DeviceGuard guard(device);
  queue(c10::cuda::getCurrentCUDAStream(device.index()).stream());
#else
  fail(
      "a tensor is on {}, but wrapq was built without CUDA. Move it to the CPU, or build with nvcc on the "
      "PATH.",
      device.str());
#endif
}

int64_t task_count(int64_t size, int64_t per_task) {
  if (size < 2 * per_task || at::in_parallel_region()) return 1;
  return std::min<int64_t>(size / per_task, at::get_num_threads());
}

/// Calls `work(task, begin, end)` for each of `tasks` shares of `size` elements, cut at multiples of `unit`.
template <class Work>
void share_out(int64_t size, int64_t tasks, int64_t unit, Work work) {
  if (tasks == 1) return work(0, 0, size);
  const int64_t share = kernels::divide_up(kernels::divide_up(size, unit), tasks) * unit;
  at::parallel_for(0, tasks, 1, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last && task * share < size; ++task) {
      work(task, task * share, std::min(size, (task + 1) * share));
    }
  });
}

template <class Work>
void for_elements(int64_t size, Work work) {
  share_out(size, task_count(size, kElementsPerThread), kSplitAlignment,
            [&](int64_t /*task*/, int64_t begin, int64_t end) { work(begin, end); });
}

kernels::Bounds bounds_in(const Tensor& low, const Tensor& high, int64_t slices) {
  return {static_cast<int32_t*>(low.mutable_data_ptr()), static_cast<int32_t*>(high.mutable_data_ptr()),
          slices};
}

void widen_on_threads(kernels::Bounds bounds, kernels::Source x, const kernels::Layout& layout) {
  const int64_t tasks = task_count(layout.size(), kElementsPerThread);
  // Where no slice spans rows, threads that take whole rows never meet. Else each gets bounds of its own.
  const bool by_rows = layout.scale_rows == layout.rows && layout.rows >= tasks;
  const int64_t copies = by_rows ? 0 : tasks - 1;
  std::vector<int32_t> keys(2 * copies * bounds.count);
  const auto bounds_of = [&](int64_t task) {
    if (by_rows || task == 0) return bounds;
    int32_t* low = keys.data() + 2 * (task - 1) * bounds.count;
    return kernels::Bounds{low, low + bounds.count, bounds.count};
  };
  for (int64_t task = 0; task <= copies; ++task) cpu::clear(bounds_of(task));
  share_out(
      layout.size(), tasks, by_rows ? layout.columns : kSplitAlignment,
      [&](int64_t task, int64_t begin, int64_t end) { cpu::widen(bounds_of(task), x, layout, begin, end); });
  for (int64_t task = 1; task <= copies; ++task) cpu::merge(bounds, bounds_of(task));
}

}  // namespace

kernels::Type kernel_type(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return kernels::Type::float32;
    case at::kHalf:
      return kernels::Type::float16;
    case at::kBFloat16:
      return kernels::Type::bfloat16;
    case at::kChar:
      return kernels::Type::int8;
    case at::kShort:
      return kernels::Type::int16;
    case at::kUInt16:
      return kernels::Type::uint16;
    default:
      return kernels::Type::uint8;
  }
}

void check_float_type(std::string_view op, std::string_view what, at::ScalarType type) {
  if (type == at::kFloat || type == at::kHalf || type == at::kBFloat16) return;
  fail("{}: {} must be float32, float16 or bfloat16, not {}. Use float32.", op, what, type_name(type));
}

bool can_use_gpu() {
#ifdef WRAPQ_WITH_CUDA
  return at::hasCUDA();
#else
  return false;
#endif
}

void launch_rounding(const kernels::Rounding& job, at::Device device) {
  if (device.is_cuda()) return on_gpu(device, [&](auto stream) { cuda::round(job, stream); });
  for_elements(job.layout.size(), [&](int64_t begin, int64_t end) { cpu::round(job, begin, end); });
}

void launch_min_max(const Tensor& x, const kernels::Layout& layout, const Tensor& low, const Tensor& high) {
  const kernels::Source source = source_of(x);
  const kernels::Bounds bounds = bounds_in(low, high, layout.slices());
  if (x.is_cuda())
    return on_gpu(x.device(), [&](auto stream) { cuda::min_max(bounds, source, layout, stream); });
  widen_on_threads(bounds, source, layout);
  cpu::finish(bounds, source.type);
}

void launch_histogram(const Tensor& x, const Tensor& counts) {
  const kernels::Source source = source_of(x);
  auto* total = counts.mutable_data_ptr<int64_t>();
  if (x.is_cuda()) {
    return on_gpu(x.device(), [&](auto stream) { cuda::histogram(source, x.numel(), total, {}, stream); });
  }
  const int64_t tasks = task_count(x.numel(), kElementsPerHistogram);
  // Kept from call to call, and left at zero, since fresh pages would cost more than the counting.
  thread_local std::vector<std::vector<int64_t>> kept;
  auto& partial = kept;
  partial.resize(std::max<size_t>(partial.size(), tasks - 1));
  share_out(x.numel(), tasks, kSplitAlignment, [&](int64_t task, int64_t begin, int64_t end) {
    if (task > 0) partial[task - 1].resize(kHistogramBins);
    cpu::histogram(source, task == 0 ? total : partial[task - 1].data(), begin, end);
  });
  for (int64_t task = 1; task < tasks; ++task) {
    if (!partial[task - 1].empty()) cpu::move_counts(partial[task - 1].data(), total);
  }
}

void launch_histogram_and_range(const Tensor& x, const Tensor& counts, const Range& range) {
  const kernels::Bounds bounds = bounds_in(range.low, range.high, 1);
  auto* total = counts.mutable_data_ptr<int64_t>();
  on_gpu(x.device(), [&](auto stream) { cuda::histogram(source_of(x), x.numel(), total, bounds, stream); });
}

void launch_sweep(const kernels::Sweep& job, at::Device device) {
  if (device.is_cuda()) {
    const Tensor room = at::empty({cuda::sweep_room(job)}, at::TensorOptions(device).dtype(at::kFloat));
    return on_gpu(device, [&](auto stream) { cuda::sweep(job, room.mutable_data_ptr<float>(), stream); });
  }
  share_out(job.outputs, task_count(job.outputs + cpu::kSweepLanes - 1, cpu::kSweepLanes), cpu::kSweepLanes,
            [&](int64_t /*task*/, int64_t begin, int64_t end) { cpu::sweep(job, begin, end); });
}

void launch_rescaling([[maybe_unused]] const kernels::Rescaling& job, at::Device device) {
  on_gpu(device, [&](auto stream) { cuda::rescale(job, stream); });
}

void launch_pack(const Tensor& codes, const Tensor& packed, int bits) {
  const auto* from = static_cast<const uint8_t*>(codes.const_data_ptr());
  auto* to = packed.mutable_data_ptr<uint8_t>();
  if (codes.is_cuda()) {
    return on_gpu(codes.device(), [&](auto stream) { cuda::pack(from, to, bits, codes.numel(), stream); });
  }
  for_elements(codes.numel(), [&](int64_t begin, int64_t end) { cpu::pack(from, to, bits, begin, end); });
}

void launch_unpack(const Tensor& packed, const Tensor& codes, int bits) {
  const auto* from = packed.const_data_ptr<uint8_t>();
  auto* to = static_cast<uint8_t*>(codes.mutable_data_ptr());
  const bool is_signed = codes.scalar_type() == at::kChar;
  if (codes.is_cuda()) {
    return on_gpu(codes.device(),
                  [&](auto stream) { cuda::unpack(from, to, bits, is_signed, codes.numel(), stream); });
  }
  for_elements(codes.numel(),
               [&](int64_t begin, int64_t end) { cpu::unpack(from, to, bits, is_signed, begin, end); });
}

}  // namespace wrapq::ops
