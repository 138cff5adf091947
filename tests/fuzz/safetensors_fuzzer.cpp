#include "fuzzing.h"
#include "wrapq/core/safetensors.h"

void read_input(std::string_view input) {
  const auto path = file_holding("model.safetensors", input);
  // Writing reads every byte that the tensors claim.
  wrapq::write_safetensors(path.parent_path() / "copy.safetensors", wrapq::read_safetensors(path));
}
