#include "fuzzing.h"
#include "wrapq/wrappers/text/text_model.h"

void read_input(std::string_view input) {
  const auto recipe = wrapq::Recipe::from_json(std::string(input));
  if (wrapq::Recipe::from_json(recipe.to_json()) != recipe) std::abort();
  recipe.validate();
  const auto model = wrapq::QuantTextModel::from_pretrained(WRAPQ_STORED "/float");
  wrapq::prepare(model, recipe);
  wrapq::convert(model);
}
