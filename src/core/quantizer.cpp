#include "wrapq/core/quantizer.h"

#include <ATen/TensorOperators.h>
#include <c10/util/accumulate.h>

#include <atomic>
#include <cmath>

#include "core/devices.h"
#include "core/known_range.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

constexpr const char* kPeakKey = "quantizer.peak";
constexpr const char* kCoveredLowKey = "quantizer.covered_low";
constexpr const char* kCoveredHighKey = "quantizer.covered_high";

/// Unique across quantizers, so that a cache cannot mistake one for another.
int64_t next_revision() {
  static std::atomic<int64_t> count = 0;
  return ++count;
}

/// The bits that a code takes in storage, or 0 if it is kept as it is.
int64_t packed_bits(const Format& format) { return format.bits == 2 ? 2 : format.bits <= 4 ? 4 : 0; }

/// Where the scales of groups are found as a tensor passes, only that of the whole is left to observe.
Spec observed(Spec spec) {
  if (spec.dynamic && spec.fp8_scale) {
    spec.granularity = Granularity::tensor;
    spec.group_size = 0;
    spec.fp8_scale = false;
  }
  return spec;
}

Range widest_range(const Range& a, const Range& b) {
  if (!b.low.defined()) return a;
  return {a.low.minimum(b.low.to(a.low.device())), a.high.maximum(b.high.to(a.high.device()))};
}

void require_finite_peak(const Tensor& peak, const std::string& name) {
  const auto value = peak.item<float>();
  if (value < INFINITY) return;
  fail("{} at '{}', and ranges need finite values. Drop that data, or load the model in float32.",
       std::isnan(value) ? "NaN" : "infinity", name);
}

}  // namespace

Quantizer::Quantizer(std::string name, Spec spec) : name_(std::move(name)) { set_spec(std::move(spec)); }

void Quantizer::set_spec(Spec spec) {
  spec.validate();
  spec_ = std::move(spec);
  reset();
}

void Quantizer::reset() {
  observer_ = make_observer(observed(spec_));
  finite_ = packed_ = log_gain = Tensor();
  covered_ = {};
  scaling_ = {};
  frozen_ = training = false;
  revision_ = next_revision();
}

Tensor Quantizer::operator()(const Tensor& x) {
  if (observes()) observe(x);
  return rounds() ? round(x) : x;
}

Tensor Quantizer::round(const Tensor& x) const {
  return spec_.dynamic ? round_on_own_range(x, spec_, scale()) : fake_quantize(x, spec_, live_scaling());
}

Scaling Quantizer::live_scaling() const {
  if (!log_gain.defined()) return scaling_;
  return {moved_to(scale(), log_gain.device()) * log_gain.to(at::kFloat).exp(),
          moved_to(zero_point(), log_gain.device())};
}

void Quantizer::observe(const Tensor& x) {
  if (x.numel() == 0) return;
  const Tensor values = x.detach();
  KnownRange known(values);
  // Where it costs no wait, refuse before the observer is spoilt. Elsewhere its pass finds the peak.
  if (values.is_cpu()) require_finite_peak(known.peak(), name_);
  const std::lock_guard lock(observing_);
  observer_->observe(values);
  const Tensor peak = known.peak();
  finite_ = finite_.defined() ? peak.maximum(finite_.to(peak.device())) : peak;
}

void Quantizer::cover(const Tensor& values) {
  const Range range = slice_range(values.detach(), spec_);
  const std::lock_guard lock(observing_);
  covered_ = widest_range(range, covered_);
}

void Quantizer::check_finite() const {
  if (has_data()) require_finite_peak(finite_, name_);
}

Range Quantizer::range() const {
  if (!has_data()) fail("'{}' has seen no data, so it has no range. Calibrate first.", name_);
  check_finite();
  const Range chosen = observer_->range(observed(spec_));
  // A slice that held only mask values is empty, with its bounds at opposite infinities.
  if (!(chosen.low > -INFINITY).logical_and(chosen.high < INFINITY).all().item<bool>()) {
    fail("the observer '{}' of '{}' gave a range that is not finite.", spec_.observer, name_);
  }
  return widest_range(chosen, covered_);
}

TensorMap Quantizer::state() const {
  if (!has_data()) return {};
  TensorMap state = observer_->state();
  state[kPeakKey] = finite_;
  if (covered_.low.defined())
    state.insert({{kCoveredLowKey, covered_.low}, {kCoveredHighKey, covered_.high}});
  return state;
}

void Quantizer::merge(const TensorMap& state) {
  if (state.empty()) return;
  TensorMap rest = state;
  const auto take = [&](const char* key) {
    return rest.contains(key) ? rest.extract(key).mapped() : Tensor();
  };
  const Tensor peak = take(kPeakKey);
  const Range covered{take(kCoveredLowKey), take(kCoveredHighKey)};
  const std::lock_guard lock(observing_);
  finite_ = finite_.defined() ? peak.maximum(finite_.to(peak.device())) : peak;
  if (covered.low.defined()) covered_ = widest_range(covered, covered_);
  observer_->merge(rest);
}

void Quantizer::set_scaling(Scaling scaling) {
  scaling_ = std::move(scaling);
  packed_ = Tensor();
  revision_ = next_revision();
}

void Quantizer::freeze() {
  if (spec_.dynamic && spec_.fp8_scale && !scale().defined()) {
    const Tensor whole = tensor_scale_for(range(), spec_).cpu();
    set_scaling({whole, whole.new_zeros({}, at::kInt)});
  }
  if (!spec_.dynamic && !scale().defined()) {
    // On the host, wherever calibration ran: a model may be elsewhere, and reading them there costs no wait.
    const Scaling found = scaling_for(range(), spec_);
    set_scaling({found.scale.cpu(), found.zero_point.cpu()});
  }
  frozen_ = true;
}

void Quantizer::freeze(Scaling scaling) {
  set_scaling(std::move(scaling));
  freeze();
}

Tensor Quantizer::quantize(const Tensor& x) const {
  if (!scale().defined()) fail("'{}' has no fixed scale. It must be static, and converted.", name_);
  return quantize_tensor(x, spec_.format, scale(), zero_point(), {}, spec_.group_size);
}

void Quantizer::set_codes(const Tensor& codes) {
  const int64_t bits = packed_bits(Format::named(spec_.format));
  // Codes wait on the host, where a model larger than the GPU's memory fits.
  scaling_ = {scale().cpu(), zero_point().cpu()};
  shape_ = codes.sizes().vec();
  packed_ = (bits > 0 ? pack_codes(codes, bits) : codes.contiguous()).cpu();
  revision_ = next_revision();
}

Tensor Quantizer::codes() const {
  if (!has_codes()) fail("'{}' keeps no codes. Only a converted weight's quantizer does.", name_);
  const Format format = Format::named(spec_.format);
  const int64_t bits = packed_bits(format);
  return bits > 0 ? unpack_codes(packed_, bits, format.is_integer() && format.is_signed, shape_) : packed_;
}

Tensor Quantizer::dequantized(at::ScalarType dtype) const {
  return dequantize_tensor(codes(), spec_.format, scale(), zero_point(), {}, spec_.group_size, dtype);
}

Tensor Quantizer::dequantized_rows(const Tensor& rows, at::ScalarType dtype) const {
  const Format format = Format::named(spec_.format);
  const int64_t bits = packed_bits(format);
  const int64_t width = shape_.at(1);
  Tensor picked;
  if (bits > 0 && width * bits % 8 == 0) {
    picked = unpack_codes(packed_.view({shape_[0], -1}).index_select(0, rows).flatten(), bits,
                          format.is_integer() && format.is_signed, {rows.numel(), width});
  } else {
    picked = codes().index_select(0, rows);
  }
  const auto of_rows = [&](const Tensor& values) {
    return values.dim() == 2 && values.size(0) > 1 ? values.index_select(0, rows) : values;
  };
  return dequantize_tensor(picked, spec_.format, of_rows(scale()), of_rows(zero_point()), {},
                           spec_.group_size, dtype);
}

void Quantizer::set_packed_codes(Tensor packed, std::vector<int64_t> shape) {
  const int64_t bits = packed_bits(Format::named(spec_.format));
  const bool fits =
      bits > 0 ? packed.numel() == (c10::multiply_integers(shape) * bits + 7) / 8 : packed.sizes() == shape;
  if (!fits || !scale().defined()) fail("the codes of '{}' do not fit its shape, or lack scales.", name_);
  packed_ = std::move(packed);
  shape_ = std::move(shape);
  revision_ = next_revision();
}

void Quantizer::divide_rows(const Tensor& factor) {
  const Tensor divided = scale() / factor.unsqueeze(1);
  scaling_.scale = spec_.granularity == Granularity::group ? storable_group_scale(divided) : divided;
  revision_ = next_revision();
}

DisabledScope::DisabledScope(const std::vector<std::shared_ptr<Quantizer>>& quantizers) {
  for (const auto& quantizer : quantizers) {
    if (quantizer && std::exchange(quantizer->enabled, false)) disabled_.push_back(quantizer);
  }
}

DisabledScope::~DisabledScope() {
  for (const auto& quantizer : disabled_) quantizer->enabled = true;
}

}  // namespace wrapq
