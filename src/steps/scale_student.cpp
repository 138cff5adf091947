#include "steps/scale_student.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// The sum over each slice of a matrix that shares one of the quantizer's scales.
Tensor sum_by_scale(const Tensor& matrix, const Quantizer& quantizer) {
  const int64_t size = quantizer.spec().group_size;
  if (size == 0) return matrix.sum_to_size(quantizer.scale().sizes());
  const int64_t missing = quantizer.scale().size(1) * size - matrix.size(1);
  const Tensor whole = missing > 0 ? at::constant_pad_nd(matrix, {0, missing}) : matrix;
  return whole.unflatten(1, {-1, size}).sum(2);
}

/// Leaves the quantizer with its codes under a new scale, and not frozen.
void rescale(Quantizer& quantizer, const Tensor& scale) {
  const Tensor packed = quantizer.packed_codes();
  const Scaling scaling{scale, quantizer.zero_point()};
  quantizer.reset();
  quantizer.set_scaling(scaling);
  quantizer.set_packed_codes(packed, quantizer.shape());
}

std::vector<std::shared_ptr<Quantizer>> unfrozen_quantizers(Model& model) {
  auto all = quantizers(model);
  std::erase_if(all, [](const auto& quantizer) { return quantizer->frozen(); });
  return all;
}

}  // namespace

/// Hands each layer its weight under the learnt scales. A weight's gradient is reduced to its scales' as soon
/// as it is known, so that all are never held at once.
class ScaleStudent::Weights : public Tap {
 public:
  explicit Weights(const ScaleStudent& student, Tensor gradient = {})
      : student_(student), gradient_(std::move(gradient)), unobserved_(unfrozen_quantizers(student.model_)) {}

  Tensor visit(const Site& site, const Tensor& x) override {
    const Quantizer* quantizer = site.quantizer.get();
    if (!student_.offsets_.contains(quantizer)) return x;
    const Spec& spec = quantizer->spec();
    const Tensor values =
        dequantize_tensor(quantizer->codes().to(x.device()), spec.format, student_.scale_of(*quantizer),
                          quantizer->zero_point(), {}, spec.group_size);
    if (!gradient_.defined()) return values;
    // A leaf would keep its whole gradient. Adding one number's worth in place gives a hook and keeps
    // nothing.
    const Tensor detached = values.variable_data();
    values.add_(anchor);
    values.register_hook(
        [detached, quantizer, share = student_.share_of(gradient_, *quantizer)](const Tensor& gradient) {
          share.add_(sum_by_scale(gradient * detached, *quantizer).cpu());
        });
    return values;
  }

  Tensor anchor = at::zeros({}, at::kFloat).requires_grad_();

 private:
  const ScaleStudent& student_;
  Tensor gradient_;
  /// Attention shows its scores to their observers even under a tap.
  DisabledScope unobserved_;
};

ScaleStudent::ScaleStudent(Model& model) : model_(model) {
  int64_t count = 0;
  for (const Layer* layer : model.layers()) {
    Quantizer* quantizer = layer->weight_site.quantizer.get();
    if (quantizer == nullptr || !quantizer->enabled || !quantizer->has_codes() ||
        quantizer->spec().power_of_two)
      continue;
    if (!offsets_.try_emplace(quantizer, count).second) continue;
    count += quantizer->scale().numel();
    quantizers_.push_back(quantizer);
    quantizer->freeze();
  }
  log_factors = at::zeros({count}, at::kFloat);
}

ScaleStudent::~ScaleStudent() {
  for (Quantizer* quantizer : quantizers_) rescale(*quantizer, quantizer->scale());
}

Tensor ScaleStudent::share_of(const Tensor& all, const Quantizer& quantizer) const {
  return all.narrow(0, offsets_.at(&quantizer), quantizer.scale().numel()).view(quantizer.scale().sizes());
}

Tensor ScaleStudent::scale_of(const Quantizer& quantizer) const {
  const Tensor scale = quantizer.scale() * share_of(log_factors, quantizer).exp();
  return quantizer.spec().granularity == Granularity::group ? storable_group_scale(scale) : scale;
}

Tensor ScaleStudent::output(const Batch& batch) {
  const Weights weights(*this);
  return model_.run(copy_of(batch)).at(0).to(at::kFloat);
}

Tensor ScaleStudent::gradient(const Batch& batch, const std::function<Tensor(const Tensor&)>& of_output) {
  Tensor gradient = log_factors.new_zeros(log_factors.sizes());
  const c10::AutoGradMode recording(true);
  const Weights weights(*this, gradient);
  const Tensor output = model_.run(copy_of(batch)).at(0).to(at::kFloat);
  if (output.requires_grad()) {
    torch::autograd::grad({output}, {weights.anchor}, {of_output(output.detach())}, /*retain_graph=*/false,
                          /*create_graph=*/false, /*allow_unused=*/true);
  }
  return gradient;
}

void ScaleStudent::adopt() {
  for (Quantizer* quantizer : quantizers_) rescale(*quantizer, scale_of(*quantizer));
  log_factors.zero_();
}

}  // namespace wrapq
