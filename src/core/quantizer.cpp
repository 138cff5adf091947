#include "wrapq/core/quantizer.h"

#include <ATen/TensorOperators.h>

#include <atomic>
#include <cmath>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

/// Unique across quantizers, so that a cache cannot mistake one for another.
int64_t next_revision() {
  static std::atomic<int64_t> count = 0;
  return ++count;
}

/// The bits that a code takes in storage, or 0 if it is kept as it is.
int64_t packed_bits(const Format& format) { return format.bits == 2 ? 2 : format.bits <= 4 ? 4 : 0; }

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
  observer_ = make_observer(spec_);
  finite_ = packed_ = Tensor();
  covered_ = {};
  scaling_ = {};
  frozen_ = false;
  revision_ = next_revision();
}

Tensor Quantizer::operator()(const Tensor& x) {
  if (observes()) observe(x);
  if (!rounds()) return x;
  return fake_quantize(x, spec_,
                       spec_.dynamic ? scaling_for(slice_range(x.detach(), spec_), spec_) : scaling_);
}

void Quantizer::observe(const Tensor& x) {
  if (x.numel() == 0) return;
  const Tensor values = x.detach();
  const Tensor peak = min_max(values).high;
  // Where it costs no wait, refuse before the observer is spoilt.
  if (peak.is_cpu()) require_finite_peak(peak, name_);
  const std::lock_guard lock(observing_);
  finite_ = finite_.defined() ? peak.maximum(finite_.to(peak.device())) : peak;
  observer_->observe(values);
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
  const Range chosen = observer_->range(spec_);
  // A slice that held only mask values is empty, with its bounds at opposite infinities.
  if (!(chosen.low > -INFINITY).logical_and(chosen.high < INFINITY).all().item<bool>()) {
    fail("the observer '{}' of '{}' gave a range that is not finite.", spec_.observer, name_);
  }
  return widest_range(chosen, covered_);
}

void Quantizer::freeze() { freeze(spec_.dynamic ? Scaling{} : scaling_for(range(), spec_)); }

void Quantizer::freeze(Scaling scaling) {
  scaling_ = std::move(scaling);
  packed_ = Tensor();
  frozen_ = true;
  revision_ = next_revision();
}

Tensor Quantizer::quantize(const Tensor& x) const {
  if (!scale().defined()) fail("'{}' has no fixed scale. It must be static, and converted.", name_);
  return quantize_tensor(x, spec_.format, scale(), zero_point(), {}, spec_.group_size);
}

void Quantizer::set_codes(const Tensor& codes) {
  const int64_t bits = packed_bits(Format::named(spec_.format));
  // Codes wait on the host, where a model larger than the GPU's memory fits.
  const Tensor plain = codes.cpu().contiguous();
  scaling_ = {scale().cpu(), zero_point().cpu()};
  shape_ = codes.sizes().vec();
  packed_ = bits > 0 ? pack_codes(plain, bits) : plain;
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

DisabledScope::DisabledScope(const std::vector<std::shared_ptr<Quantizer>>& quantizers) {
  for (const auto& quantizer : quantizers) {
    if (quantizer && std::exchange(quantizer->enabled, false)) disabled_.push_back(quantizer);
  }
}

DisabledScope::~DisabledScope() {
  for (const auto& quantizer : disabled_) quantizer->enabled = true;
}

}  // namespace wrapq
