#include "core/scale_search.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>

#include "kernels/cpu/scale_search.h"

namespace wrapq {

Scaling searched_scaling(const Tensor& matrix, const Spec& spec, bool may_be_negative) {
  constexpr int64_t kRowsForThread = 16;
  const Tensor values = matrix.detach().to(at::kCPU, at::kFloat).contiguous();
  const Tensor scales =
      values.new_empty({values.size(0), (values.size(1) + spec.group_size - 1) / spec.group_size});
  const kernels::cpu::ScaleSearch job{.format = Format::named(spec.format),
                                      .may_be_negative = may_be_negative,
                                      .columns = values.size(1),
                                      .group = spec.group_size,
                                      .values = values.const_data_ptr<float>(),
                                      .scales = scales.mutable_data_ptr<float>()};
  at::parallel_for(0, values.size(0), kRowsForThread,
                   [&](int64_t first, int64_t end) { kernels::cpu::search_scales(job, first, end); });
  const Tensor usable = storable_group_scale(scales.masked_fill(scales.abs() < 1e-30, 1)).to(matrix.device());
  return {usable, usable.new_zeros(usable.sizes(), at::kInt)};
}

}  // namespace wrapq
