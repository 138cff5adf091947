#include "steps/flat_matrix.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <bit>
#include <cmath>
#include <numbers>
#include <random>

namespace wrapq {

Tensor random_signs(int64_t size) {
  std::mt19937 random(size);
  Tensor signs = at::empty({size}, at::kFloat);
  std::generate_n(signs.mutable_data_ptr<float>(), size, [&] { return random() % 2 == 0 ? 1.0F : -1.0F; });
  return signs;
}

Tensor flat_matrix(int64_t size) {
  const bool is_power_of_two = std::has_single_bit(static_cast<uint64_t>(size));
  const auto count = static_cast<double>(size);
  Tensor matrix = at::empty({size, size}, at::kFloat);
  auto* entries = matrix.mutable_data_ptr<float>();
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j < size; ++j) {
      const double angle = 2 * std::numbers::pi * static_cast<double>(i * j % size) / count;
      const double entry = is_power_of_two ? 1 - 2 * (std::popcount(static_cast<uint64_t>(i & j)) % 2)
                                           : std::cos(angle) + std::sin(angle);
      entries[i * size + j] = static_cast<float>(entry / std::sqrt(count));
    }
  }
  return matrix;
}

Tensor scrambling_matrix(int64_t size) { return flat_matrix(size) * random_signs(size).unsqueeze(1); }

}  // namespace wrapq
