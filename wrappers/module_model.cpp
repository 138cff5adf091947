#include "wrapq/wrappers/module_model.h"

#include <set>

namespace wrapq {
namespace {

/// Puts modules in evaluation mode while it lives, so that dropout and batch norms leave no trace.
class EvaluationScope {
 public:
  explicit EvaluationScope(const std::vector<std::shared_ptr<torch::nn::Module>>& modules) {
    for (const auto& module : modules) modes_.emplace_back(module.get(), module->is_training());
    for (const auto& module : modules) {
      if (module->is_training()) module->eval();
    }
  }
  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;

  /// Parents come first, so each child ends in its own mode.
  ~EvaluationScope() {
    for (const auto& [module, training] : modes_) {
      if (module->is_training() != training) module->train(training);
    }
  }

 private:
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

bool holds_matrix(const torch::nn::Module& module) {
  for (const Tensor& parameter : module.parameters(/*recurse=*/false)) {
    if (parameter.defined() && parameter.dim() >= 2) return true;
  }
  return false;
}

std::string class_name(const torch::nn::Module& module) {
  std::string_view name = module.name();
  name.remove_prefix(name.rfind(':') + 1);
  if (name.starts_with("Quant") && dynamic_cast<const Wrapper*>(&module) != nullptr)
    name.remove_prefix(std::string_view("Quant").size());
  if (name.ends_with("Impl")) name.remove_suffix(std::string_view("Impl").size());
  return std::string(name);
}

}  // namespace

ModuleClasses classes_of(const torch::nn::Module& module) {
  ModuleClasses classes{{"", {class_name(module)}}};
  for (const auto& item : module.named_modules("", /*include_self=*/false))
    classes[item.key()] = {class_name(*item.value())};
  return classes;
}

TensorMap tensors_of(const torch::nn::Module& module) {
  TensorMap tensors;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      if (item.value().defined()) tensors[item.key()] = item.value();
    }
  }
  return tensors;
}

ModuleModel::ModuleModel(const NamedModules& roots, Forward forward) : forward_(std::move(forward)) {
  std::set<const torch::nn::Module*> seen;
  for (const auto& [prefix, root] : roots) {
    for (const auto& item : root->named_modules(prefix)) {
      const std::string& name = item.key();
      if (!seen.insert(item.value().get()).second) continue;
      modules_.push_back(item.value());
      auto* wrapper = dynamic_cast<Wrapper*>(item.value().get());
      if (wrapper == nullptr) {
        if (holds_matrix(*item.value())) bare_layers_.push_back(name);
        continue;
      }
      wrappers_.push_back(wrapper);
      // A prepared part keeps the names that it has in the whole.
      if (wrapper->preparation) continue;
      if (Layer* layer = wrapper->layer()) layer->name = name;
      for (const auto& [own, site] : wrapper->sites())
        site->name = name.empty() ? own : fmt::format("{}.{}", name, own);
    }
  }
}

std::vector<Site*> ModuleModel::sites() {
  std::vector<Site*> result;
  for (const Wrapper* wrapper : wrappers_) {
    for (const auto& entry : wrapper->sites()) result.push_back(entry.second);
  }
  return result;
}

std::vector<Layer*> ModuleModel::layers() {
  std::vector<Layer*> result;
  for (Wrapper* wrapper : wrappers_) {
    if (Layer* layer = wrapper->layer()) result.push_back(layer);
  }
  return result;
}

std::vector<Tensor> ModuleModel::run(const Batch& batch) {
  const EvaluationScope evaluation(modules_);
  const auto mask = batch.kwargs.find("attention_mask");
  const bool is_padded =
      mask != batch.kwargs.end() && mask->second.dim() == 2 && preparation() && !preparation()->converted;
  const PaddingScope padding(is_padded ? mask->second.ne(0) : Tensor());
  return forward_(batch);
}

std::shared_ptr<Preparation> ModuleModel::preparation() {
  for (const Wrapper* wrapper : wrappers_) {
    if (wrapper->preparation) return wrapper->preparation;
  }
  return nullptr;
}

void ModuleModel::set_preparation(std::shared_ptr<Preparation> preparation) {
  for (Wrapper* wrapper : wrappers_) wrapper->preparation = preparation;
}

}  // namespace wrapq
