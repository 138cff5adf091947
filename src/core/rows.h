#pragma once

#include <array>
#include <vector>

#include "wrapq/core/group_fit.h"

namespace wrapq {

inline constexpr std::array<std::pair<const char*, Tensor Rows::*>, 5> kRowFields{{
    {"input", &Rows::input},
    {"float_input", &Rows::float_input},
    {"wanted_output", &Rows::wanted_output},
    {"residual_norm", &Rows::residual_norm},
    {"cost", &Rows::cost},
}};

inline constexpr int64_t kMostRowsInShare = 4096;

Rows join_rows(const std::vector<Rows>& parts);
Rows slice_rows(const Rows& rows, int64_t first, int64_t end);
/// The rows at `indices`.
Rows select_rows(const Rows& rows, const Tensor& indices);
/// At most `count` indices below `size`, evenly spread.
Tensor spread_indices(int64_t size, int64_t count, at::Device device);
/// At most `most` of the rows that the layer's weight multiplies in `input`, as a float32 copy. The longest
/// are among a Linear's. A convolution's are patches, in the order of its flattened weight.
Tensor input_rows(const Layer& layer, const Tensor& input, int64_t most);
/// Every process's rows.
Rows gather_rows(const Rows& own, Peers& peers, at::Device device);

/// What brings rows of these lengths down to `most` times the typical one. Shorter rows get 1.
Tensor capping_factors(const Tensor& norms, double most);
/// How much each row counts, [rows, 1]. A language model's first token can be a thousand times as large as
/// the rest. Its error matters relative to that, and at full weight it would be all that a fit sees.
Tensor row_weights(const Rows& rows);

/// A matrix of [rows, columns], for products that sum over its rows. Where the CPU has integer GEMM, which is
/// four times as fast, its columns are rounded to 8 bits: that noise is far below what any fit adds as
/// damping.
class ProductOperand {
 public:
  explicit ProductOperand(const Tensor& rows);

  /// Adds this' other to `sum`. Both have at most kMostRowsInShare rows, so that int32 holds the sums.
  void add_product(Tensor& sum, const ProductOperand& other);

 private:
  void add_own_product(Tensor& sum) const;

  Tensor values_;
  Tensor transposed_;
  Tensor scale_;
};

}  // namespace wrapq
