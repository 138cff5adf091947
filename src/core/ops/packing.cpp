// pack and unpack.
#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/ops/backend.h"
#include "core/ops/launch.h"
#include "wrapq/core/error.h"

namespace wrapq::ops {
namespace {

int64_t codes_per_byte(std::string_view op, int64_t bits) {
  if (bits != 2 && bits != 4) fail("{}: codes of {} bits cannot be packed. Pass 2 or 4.", op, bits);
  return 8 / bits;
}

void check_codes_fit(const Tensor& codes, int bits) {
  const Format format{Format::Kind::integer, bits, codes.scalar_type() == at::kChar};
  const auto [least, greatest] = at::aminmax(codes);
  const auto low = least.item().toFloat();
  const auto high = greatest.item().toFloat();
  if (low >= format.lowest() && high <= format.highest()) return;
  fail("pack_codes: the codes run from {} to {}, which {} cannot hold. Quantize to that format first.", low,
       high, format.name());
}

}  // namespace

Tensor infer_pack(const Tensor& codes, int64_t bits) {
  const int64_t per_byte = codes_per_byte("pack_codes", bits);
  if (codes.scalar_type() != at::kChar && codes.scalar_type() != at::kByte) {
    fail("pack_codes: codes must be int8 or uint8, not {}. Pass them as quantize_tensor gives them.",
         type_name(codes.scalar_type()));
  }
  return at::empty_symint({(codes.sym_numel() + (per_byte - 1)) / per_byte},
                          codes.options().dtype(at::kByte));
}

Tensor compute_pack(const Tensor& codes, int64_t bits) {
  Tensor packed = infer_pack(codes, bits);
  if (codes.numel() == 0) return packed;
  if (codes.is_cpu()) check_codes_fit(codes, static_cast<int>(bits));
  launch_pack(codes.contiguous(), packed, static_cast<int>(bits));
  return packed;
}

Tensor infer_unpack(const Tensor& packed, int64_t bits, bool is_signed, at::IntArrayRef shape) {
  const int64_t per_byte = codes_per_byte("unpack_codes", bits);
  if (packed.scalar_type() != at::kByte) {
    fail("unpack_codes: packed codes are uint8, not {}. Pass them as pack_codes gives them.",
         type_name(packed.scalar_type()));
  }
  uint64_t count = 0;
  const bool absurd = std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; }) ||
                      c10::safe_multiplies_u64(shape, &count) || count > INT64_MAX / 2;
  if (absurd || packed.sym_numel() != kernels::divide_up(static_cast<int64_t>(count), per_byte)) {
    fail("unpack_codes: {} bytes are not the {}-bit codes of shape [{}]. Pass the shape that was packed.",
         c10::str(packed.sym_numel()), bits, fmt::join(shape, ", "));
  }
  return at::empty(shape, packed.options().dtype(is_signed ? at::kChar : at::kByte));
}

Tensor compute_unpack(const Tensor& packed, int64_t bits, bool is_signed, at::IntArrayRef shape) {
  Tensor codes = infer_unpack(packed, bits, is_signed, shape);
  if (codes.numel() > 0) launch_unpack(packed.contiguous(), codes, static_cast<int>(bits));
  return codes;
}

}  // namespace wrapq::ops
