#include "wrapq/wrappers/activation.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include <map>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

using Elementwise = Tensor (*)(const Tensor&);

Elementwise activation_named(const std::string& name) {
  const Elementwise silu = [](const Tensor& x) { return at::silu(x); };
  const Elementwise tanh_gelu = [](const Tensor& x) { return at::gelu(x, "tanh"); };
  const std::map<std::string, Elementwise> functions{
      {"silu", silu},
      {"swish", silu},
      {"relu", [](const Tensor& x) { return x.relu(); }},
      {"gelu", [](const Tensor& x) { return at::gelu(x); }},
      {"gelu_new", tanh_gelu},
      {"gelu_pytorch_tanh", tanh_gelu},
      {"sigmoid", [](const Tensor& x) { return x.sigmoid(); }},
      {"tanh", [](const Tensor& x) { return x.tanh(); }},
  };
  std::vector<std::string> names;
  for (const auto& [known, function] : functions) {
    if (known == name) return function;
    names.push_back(known);
  }
  fail("the activation '{}' is not implemented. The nearest are {}.", name, nearest_names(name, names));
}

}  // namespace

QuantActivationImpl::QuantActivationImpl(const std::string& function)
    : Wrapper("QuantActivation"), function_(activation_named(function)) {
  register_site("output_quantizer", output_);
}

Tensor QuantActivationImpl::forward(const Tensor& x) { return output_(function_(x)); }

}  // namespace wrapq
