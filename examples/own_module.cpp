// Quantizes a LibTorch module of your own, and exports it.

#include <torch/nn/modules/linear.h>
#include <wrapq/wrapq.h>

#include <iostream>

struct Network : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return second(first(x).relu()); }

  wrapq::QuantLinear first = register_module("first", wrapq::QuantLinear(torch::nn::Linear(64, 256)));
  wrapq::QuantLinear second = register_module("second", wrapq::QuantLinear(torch::nn::Linear(256, 10)));
};

int main() {
  const at::NoGradGuard no_gradients;
  const auto network = std::make_shared<Network>();
  const auto x = torch::randn({8, 64});
  const auto expected = network->forward(x);

  wrapq::prepare(network, wrapq::Recipe("w8a8"));
  wrapq::calibrate(network, torch::randn({1024, 64}).split(64));
  wrapq::convert(network);

  std::cout << wrapq::compare(expected, network->forward(x)) << '\n';
  wrapq::export_onnx(network, "own_module.onnx", x);
}
