// Quantizes a whole language model, shows what that cost, and exports it.

#include <wrapq/wrapq.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 4) wrapq::fail("usage: text_model CHECKPOINT_FOLDER [RECIPE] [OUTPUT.onnx]");
  const wrapq::Recipe recipe(argc > 2 ? argv[2] : "npu");
  const std::string output = argc > 3 ? argv[3] : "text_model.onnx";
  const at::NoGradGuard no_gradients;

  auto model = wrapq::QuantTextModel::from_pretrained(argv[1]);
  const auto calibration = wrapq::sample_text(*model, {.samples = 16, .length = 128, .seed = 0});
  const auto held_out = wrapq::sample_text(*model, {.samples = 2, .length = 64, .seed = 1});
  const auto expected = model->forward(held_out);

  wrapq::prepare(model, recipe);
  wrapq::calibrate(model, calibration.split(1));
  wrapq::convert(model);

  std::cout << wrapq::compare(expected, model->forward(held_out)) << '\n';
  const auto written = wrapq::export_onnx(model, output);
  std::cout << "Wrote " << output << " (" << written.bytes << " bytes)\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
