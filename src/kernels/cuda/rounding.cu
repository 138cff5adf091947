#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"

namespace wrapq::kernels::cuda {
namespace {

template <class Apply>
__device__ void round_alike(Apply apply, Pack<float>& pack, float scale, float zero_point) {
  WRAPQ_UNROLL
  for (float& value : pack.values) value = apply(value, scale, zero_point);
}

__device__ float zero_point_at(const Rounding& job, int64_t slice) {
  return static_cast<float>(job.zero_point ? job.zero_point[slice] : 0);
}

/// One scale and zero point: the given ones, unless the job has its own on the device.
struct WholeTensor {
  float scale;
  float zero_point;

  template <class Apply>
  __device__ void operator()(Apply apply, const Rounding& job, Pack<float>& pack, int64_t, int) const {
    const bool is_given = job.scale_is_on_host;
    round_alike(apply, pack, is_given ? scale : *job.scale, is_given ? zero_point : zero_point_at(job, 0));
  }
};

/// Each pack lies within one slice.
struct WholePacks {
  Divisors<Divisor> divisors;

  template <class Apply>
  __device__ void operator()(Apply apply, const Rounding& job, Pack<float>& pack, int64_t start, int) const {
    const int64_t slice = Cursor(divisors, start).slice();
    round_alike(apply, pack, job.scale[slice], zero_point_at(job, slice));
  }
};

/// Each element has the next slice, and no pack wraps around to the first.
struct SliceEach {
  Divisor slices;

  template <class Apply>
  __device__ void operator()(Apply apply, const Rounding& job, Pack<float>& pack, int64_t start,
                             int count) const {
    const int64_t first = start % slices;
    const Pack<float> scales = load_pack(job.scale + first, count);
    const Pack<float> zeros = job.zero_point ? load_as<int32_t>(job.zero_point, first, count) : Pack<float>{};
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i)
      pack.values[i] = apply(pack.values[i], scales.values[i], zeros.values[i]);
  }
};

struct AnySlices {
  Divisors<Divisor> divisors;

  template <class Apply>
  __device__ void operator()(Apply apply, const Rounding& job, Pack<float>& pack, int64_t start,
                             int count) const {
    Cursor cursor(divisors, start);
    if (cursor.run() >= count)
      return round_alike(apply, pack, job.scale[cursor.slice()], zero_point_at(job, cursor.slice()));
    // Past the last element the cursor wraps around, so it stays among the scales.
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i, cursor.advance(1))
      pack.values[i] = apply(pack.values[i], job.scale[cursor.slice()], zero_point_at(job, cursor.slice()));
  }
};

template <class Apply, class Slices>
__global__ void round_packs(Apply apply, Slices round_pack, Rounding job, int64_t size) {
  const int64_t start = thread_number() * kPackSize;
  const int count = pack_count(start, size);
  if (count == 0) return;
  Pack<float> pack = load(job.input, start, count);
  round_pack(apply, job, pack, start, count);
  store(pack, job.output, start, count);
}

/// Calls `use` with the cheapest way to find the scales of the job's packs.
template <class Use>
void with_slices(const Rounding& job, Use use) {
  const Layout& layout = job.layout;
  if (job.scale_is_on_host)
    return use(WholeTensor{*job.scale, static_cast<float>(job.zero_point ? *job.zero_point : 0)});
  if (layout.slices() == 1) return use(WholeTensor{});
  if (layout.group == 1 && layout.slices() % kPackSize == 0) return use(SliceEach{Divisor(layout.slices())});
  const Divisors<Divisor> divisors(layout);
  if (layout.group % kPackSize == 0 && layout.columns % kPackSize == 0) return use(WholePacks{divisors});
  return use(AnySlices{divisors});
}

}  // namespace

void round(const Rounding& job, void* stream) {
  const int64_t size = job.layout.size();
  with_arithmetic(job.operation, job.format, [&](auto apply) {
    with_slices(job, [&](auto slices) {
      launch(round_packs<decltype(apply), decltype(slices)>, divide_up(size, kPackSize), stream, apply,
             slices, job, size);
    });
  });
}

}  // namespace wrapq::kernels::cuda
