// Quantizes the first decoder layer of a language model, shows what that cost, and exports it.

#include <wrapq/wrapq.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 4) wrapq::fail("usage: decoder_layer CHECKPOINT_FOLDER [RECIPE] [OUTPUT.onnx]");
  const wrapq::Recipe recipe(argc > 2 ? argv[2] : "npu");
  const std::string output = argc > 3 ? argv[3] : "decoder_layer.onnx";
  const at::NoGradGuard no_gradients;

  // The first layer reads the embeddings of the tokens.
  auto model = wrapq::QuantTextModel::from_pretrained(argv[1]);
  const auto sample_inputs = [&](const wrapq::SamplingOptions& options) {
    return model->embed_tokens(wrapq::sample_text(*model, options), at::kFloat);
  };
  const auto calibration = sample_inputs({.samples = 16, .length = 128, .seed = 0});
  const auto held_out = sample_inputs({.samples = 2, .length = 64, .seed = 1});

  const auto tensors = wrapq::read_pretrained_weights(argv[1]);
  wrapq::QuantDecoderLayer layer(model->config(), wrapq::Weights(tensors, model->prefix())["layers"]["0"], 0);
  const auto expected = layer(held_out);

  wrapq::prepare(layer, recipe);
  wrapq::calibrate(layer, calibration.split(1));
  wrapq::convert(layer);

  std::cout << wrapq::compare(expected, layer(held_out)) << '\n';
  const auto written = wrapq::export_onnx(layer, output, held_out);
  std::cout << "Wrote " << output << " (" << written.bytes << " bytes)\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
