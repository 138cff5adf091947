// The input is wrapq.json, a zero byte, and the file of tensors that it names.
#include <ATen/ops/ones.h>

#include "fuzzing.h"
#include "wrapq/wrappers/text/text_model.h"

void read_input(std::string_view input) {
  const size_t end = input.find('\0');
  if (end == std::string_view::npos) return;
  file_holding("tensors", input.substr(end + 1));
  const auto folder = file_holding("wrapq.json", input.substr(0, end)).parent_path();
  auto model = wrapq::QuantTextModel::from_pretrained(WRAPQ_STORED "/float");
  wrapq::load(folder, model);
  // Only running shows that a transform does not fit, and LibTorch then says so.
  try {
    model->forward(at::ones({1, 2}, at::kLong));
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}
