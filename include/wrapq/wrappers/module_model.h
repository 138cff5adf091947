#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/core/checkpoint.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"
#include "wrapq/core/snapshot.h"
#include "wrapq/core/training.h"
#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// A tree of modules that holds wrappers, as a `Model`. It is a view: all state stays in the wrappers.
class WRAPQ_API ModuleModel : public Model {
 public:
  using NamedModules = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;
  using Forward = std::function<std::vector<Tensor>(const Batch&)>;

  /// Each root is named by its dotted path in the model; a lone root's is empty.
  ModuleModel(const NamedModules& roots, Forward forward);

  std::vector<Site*> sites() override;
  std::vector<Layer*> layers() override;
  std::vector<std::string> bare_layers() override { return bare_layers_; }
  /// Runs in evaluation mode.
  std::vector<Tensor> run(const Batch& batch) override;
  std::shared_ptr<Preparation> preparation() override;
  void set_preparation(std::shared_ptr<Preparation> preparation) override;

 private:
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<Wrapper*> wrappers_;
  std::vector<std::string> bare_layers_;
  Forward forward_;
};

/// Views a module whose `forward` takes one to three tensors and returns one.
/// For any other, build a `ModuleModel` with a function that calls it.
template <class Module>
ModuleModel as_model(const std::shared_ptr<Module>& module) {
  return ModuleModel({{"", module}}, [module](const Batch& batch) -> std::vector<Tensor> {
    const auto& x = batch.args;
    if (!batch.kwargs.empty()) fail("{} takes its tensors by position, not by name.", module->name());
    if constexpr (requires { Tensor(module->forward(x[0])); }) {
      if (x.size() == 1) return {module->forward(x[0])};
    }
    if constexpr (requires { Tensor(module->forward(x[0], x[1])); }) {
      if (x.size() == 2) return {module->forward(x[0], x[1])};
    }
    if constexpr (requires { Tensor(module->forward(x[0], x[1], x[2])); }) {
      if (x.size() == 3) return {module->forward(x[0], x[1], x[2])};
    }
    fail("{} has no forward that takes {} tensors and returns one. Call it through a ModuleModel.",
         module->name(), x.size());
  });
}

template <class Module>
auto as_model(const torch::nn::ModuleHolder<Module>& module) {
  return as_model(module.ptr());
}

/// A module's parameters and buffers, by name.
WRAPQ_API TensorMap tensors_of(const torch::nn::Module& module);

/// The class of each module in `module`, without its namespace, a wrapper's `Quant` or a final `Impl`.
WRAPQ_API ModuleClasses classes_of(const torch::nn::Module& module);

/// A module holder, or a shared pointer to a module.
template <class Handle>
concept ModuleHandle = requires(const Handle& handle) { handle->named_children(); };

template <ModuleHandle Handle>
void prepare(const Handle& module, const Recipe& recipe) {
  auto model = as_model(module);
  prepare(model, recipe, classes_of(*module));
}

/// `batches` is any range of tensors or of `Batch`es.
template <ModuleHandle Handle, class Batches = std::vector<Batch>>
void calibrate(const Handle& module, const Batches& batches, const Progress& progress = {},
               const CalibrateOptions& options = {}) {
  auto model = as_model(module);
  calibrate(model, batch_source(batches), progress, options);
}

template <ModuleHandle Handle>
void calibrate(const Handle& module) {
  auto model = as_model(module);
  calibrate(model);
}

template <ModuleHandle Handle>
void convert(const Handle& module) {
  auto model = as_model(module);
  convert(model);
}

template <ModuleHandle Handle>
std::vector<std::shared_ptr<Quantizer>> quantizers(const Handle& module) {
  auto model = as_model(module);
  return quantizers(model);
}

template <ModuleHandle Handle>
std::vector<StepNote> step_notes(const Handle& module) {
  auto model = as_model(module);
  return step_notes(model);
}

template <ModuleHandle Handle>
std::vector<Tensor> begin_training(const Handle& module, bool learn_scales = true) {
  auto model = as_model(module);
  return begin_training(model, learn_scales);
}

template <ModuleHandle Handle>
void end_training(const Handle& module) {
  auto model = as_model(module);
  end_training(model);
}

template <ModuleHandle Handle>
void save(const Handle& module, const std::filesystem::path& folder) {
  auto model = as_model(module);
  save(model, folder, tensors_of(*module));
}

/// Makes the float `module` the converted one in `folder`, in place.
template <ModuleHandle Handle>
void load(const std::filesystem::path& folder, const Handle& module) {
  auto model = as_model(module);
  load(folder, model, tensors_of(*module));
}

}  // namespace wrapq
