#include "wrapq/wrappers/weighted.h"

#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>

#include "core/devices.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

bool wants_gradient(const Tensor& x) {
  return x.defined() && x.requires_grad() && c10::GradMode::is_enabled();
}

Tensor checked_weight(const std::string& name, const Tensor& weight) {
  if (!weight.defined() || weight.dim() < 2 || !weight.is_floating_point()) {
    fail("a {} needs a float weight with at least two axes.", name);
  }
  return weight;
}

}  // namespace

WeightedWrapper::WeightedWrapper(std::string name, Layer::Kind kind, Tensor weight, Tensor bias)
    : Wrapper(std::move(name)), layer_(kind, checked_weight(this->name(), weight), std::move(bias)) {
  register_slot("weight", layer_.weight);
  register_slot("bias", layer_.bias);
  if (kind != Layer::Kind::embedding) register_site("input_quantizer", layer_.input_site);
  register_site("weight_quantizer", layer_.weight_site);
  register_site("output_quantizer", layer_.output_site);
}

void WeightedWrapper::note_call() {
  if (is_calibrating()) std::atomic_ref(layer_.has_run).store(true, std::memory_order_relaxed);
}

bool WeightedWrapper::needs_plain_ops(const Tensor& x) const {
  if (preparation && preparation->training) return true;
  return Tap::current() != nullptr || wants_gradient(x) || wants_gradient(weight()) || wants_gradient(bias());
}

std::shared_ptr<const Quantizer> WeightedWrapper::current_codes() {
  const std::lock_guard lock(caching_);
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  layer_.refresh_codes();
  const auto& quantizer = layer_.weight_site.quantizer;
  const bool is_current = codes_revision_ == quantizer->revision() && codes_->has_codes();
  if (!is_current || codes_->packed_codes().device() != weight().device()) {
    codes_ = codes_on(weight().device(), quantizer);
    codes_revision_ = quantizer->revision();
  }
  return codes_;
}

Tensor WeightedWrapper::effective_weight(at::ScalarType dtype) {
  const Site& site = layer_.weight_site;
  if (layer_.is_training()) return site.pass(layer_.trained_weight()).to(dtype);
  const auto codes = site.rounds() ? current_codes() : nullptr;
  const auto exact = [&] { return layer_.is_transformed() ? layer_.float_weight() : weight(); };
  // A rounded weight's values are its codes', so a tap is not made to wait for a transform.
  if (Tap::current() != nullptr) return site(site.rounds() ? weight() : exact()).to(dtype);
  const bool is_ready = weight().scalar_type() == dtype && !layer_.is_transformed();
  if (!site.rounds() && (is_ready || wants_gradient(weight()))) return exact().to(dtype);

  const auto make = [&] { return codes ? codes->dequantized(dtype) : exact().to(dtype); };
  Tensor values = keeps_float_weight ? cached(Form::values, dtype, make) : make();
  if (!wants_gradient(weight())) return values;
  // The codes' values, with the gradient of plain rounding.
  const Tensor rounded = site.quantize(layer_.float_weight()).to(dtype);
  return values + (rounded - rounded.detach());
}

Tensor WeightedWrapper::effective_bias(at::ScalarType dtype) const {
  Tensor values = layer_.weight_site.rounds() ? layer_.corrected_bias() : layer_.float_bias();
  if (!values.defined()) return values;
  if (const Tensor scale = layer_.bias_scale(); scale.defined() && Tap::current() == nullptr) {
    values = values + ((values / scale).round() * scale - values).detach();
  }
  return values.to(dtype);
}

Tensor WeightedWrapper::cached(Form form, at::ScalarType dtype, const std::function<Tensor()>& make) {
  const Site& site = layer_.weight_site;
  const std::lock_guard lock(caching_);
  const auto transforms = std::ssize(layer_.input_transform) + std::ssize(layer_.output_transform);
  const CacheKey key{weight().const_data_ptr(), version_of(weight()),
                     site.rounds() ? site.quantizer->revision() : -transforms, form, dtype};
  if (!cache_.defined() || key != key_) {
    // What is kept may later be needed by a backward pass, which refuses inference tensors.
    const c10::InferenceMode ordinary_tensors(false);
    const c10::NoGradGuard no_gradients;
    cache_ = Tensor();
    cache_ = make();
    key_ = key;
  }
  return cache_;
}

}  // namespace wrapq
