#include <ATen/ops/zeros.h>

#include "fuzzing.h"
#include "wrapq/wrappers/text/config.h"
#include "wrapq/wrappers/text/rope.h"

void read_input(std::string_view input) {
  const auto config = wrapq::TextConfig::from_json(std::string(input));
  wrapq::QuantRotaryEmbedding(config.rope, config.head_dim)->slice(at::zeros({1, 2, 1}), 0);
}
