// Measures which of a layer's rows and outputs the model's predictions depend on, so that later steps put
// their error elsewhere.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "core/rows.h"
#include "wrapq/core/error.h"
#include "wrapq/core/step.h"

namespace wrapq {
namespace {

/// Outputs are related only within blocks of at most this many, which bounds the memory.
constexpr int64_t kWidestBlock = 2048;
/// In typical gradients' lengths. A few tokens would otherwise be all that the curvature knows.
constexpr double kLongestGradient = 2;
/// The damping, for each output in a block over each row.
constexpr double kCaution = 3;
/// No output counts for nothing, since other data may need it.
constexpr double kLeastCurvature = 0.01;

std::vector<Tensor> empty_curvature(int64_t outputs, at::Device device) {
  const int64_t count = (outputs + kWidestBlock - 1) / kWidestBlock;
  std::vector<Tensor> blocks;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t size = (outputs + i) / count;
    blocks.push_back(at::zeros({size, size}, at::device(device).dtype(at::kFloat)));
  }
  return blocks;
}

void add_to_curvature(std::vector<Tensor>& blocks, const Tensor& gradient) {
  const Tensor norms = at::linalg_vector_norm(gradient, 2, {1}, /*keepdim=*/true);
  const Tensor capped = gradient * capping_factors(norms, kLongestGradient);
  for (const Tensor& rows : capped.split(kMostRowsInShare)) {
    int64_t first = 0;
    for (Tensor& block : blocks) {
      ProductOperand operand(rows.narrow(1, first, block.size(0)));
      operand.add_product(block, operand);
      first += block.size(0);
    }
  }
}

/// Damps the more, the fewer rows there were, and scales the diagonal's mean to 1.
void finish_curvature(std::vector<Tensor>& blocks, double rows, Peers& peers) {
  const auto normalize = [&] {
    std::vector<Tensor> diagonals;
    for (const Tensor& block : blocks) diagonals.push_back(block.diagonal());
    const Tensor mean = at::cat(diagonals).mean();
    for (const Tensor& block : blocks) block.div_(mean).nan_to_num_(0);
  };
  for (Tensor& block : blocks) block = peers.sum(block);
  normalize();
  for (const Tensor& block : blocks) {
    const Tensor diagonal = block.diagonal();
    const double strength = kCaution * static_cast<double>(block.size(0)) / rows;
    diagonal.add_((diagonal + diagonal.median()) / 2, strength).add_(kLeastCurvature);
  }
  normalize();
}

class Weigh : public Step {
 public:
  void survey(ModelFit& fit, const Progress& progress) override {
    if (!fit.model.has_gradients())
      return fit.note({"weigh", "model", false, "it needs a known decoder with its head"});
    std::vector<Batch> samples = fit.fitted;
    if (!fit.model.preparation()->held_out_was_fitted)
      samples.insert(samples.end(), fit.held_out.begin(), fit.held_out.end());

    std::vector<Layer*> layers;
    for (const Group& group : fit.model.groups()) {
      for (Layer* layer : group.layers) {
        if (!layer->weight_site.quantizer || !layer->weight_site.quantizer->enabled) continue;
        layer->sensitivity = {empty_curvature(layer->weight.size(0), fit.device),
                              std::vector<Tensor>(samples.size())};
        layers.push_back(layer);
      }
    }
    if (layers.empty()) return fit.note({"weigh", "model", false, "no weight is rounded"});

    int64_t own_rows = 0;
    const auto add = [&](size_t sample, Layer& layer, const Tensor& gradient) {
      auto& [curvature, row_costs] = layer.sensitivity;
      if (curvature.empty()) return;
      // An output's error grows with the size of its weights.
      const Tensor sizes = at::linalg_vector_norm(layer.stand_in.value().weight, 2, {1});
      row_costs[sample] = gradient.square().mv(sizes.square());
      if (sample >= fit.fitted.size()) return;
      add_to_curvature(curvature, gradient);
      if (&layer == layers.front()) own_rows += gradient.size(0);
    };
    fit.model.send_gradients(samples, fit.device, add, progress);
    const auto rows = fit.peers.sum(at::scalar_tensor(own_rows, at::kDouble)).item<double>();
    for (Layer* layer : layers) finish_curvature(layer->sensitivity.curvature, rows, fit.peers);
    fit.note({"weigh", "model", true, fmt::format("gradients at {} tokens", rows)});
  }
};

const bool kWeighRegistered = register_step("weigh", [] { return std::make_shared<Weigh>(); });

}  // namespace
}  // namespace wrapq
