#include "wrappers/text/rope_config.h"

#include <algorithm>
#include <cmath>

namespace wrapq {
namespace {

RopeConfig::Kind rope_kind(const ConfigSection& rope) {
  const auto* key = rope.text("rope_type") ? "rope_type" : "type";
  const auto name = rope.text(key).value_or("default");
  if (name == "default") return RopeConfig::Kind::plain;
  if (name == "linear") return RopeConfig::Kind::linear;
  if (name == "llama3") return RopeConfig::Kind::llama3;
  if (name == "yarn") return RopeConfig::Kind::yarn;
  rope.refuse(key, "wrapq implements only default, linear, llama3 and yarn");
}

void refuse_unknown_rope_keys(const ConfigSection& rope, RopeConfig::Kind kind, bool multimodal) {
  using enum RopeConfig::Kind;
  std::vector<std::string_view> known{"rope_type", "type", "rope_theta", "partial_rotary_factor"};
  const auto allow = [&](std::initializer_list<std::string_view> keys) { known.insert(known.end(), keys); };
  if (kind != plain) allow({"factor", "original_max_position_embeddings"});
  if (kind == llama3) allow({"low_freq_factor", "high_freq_factor"});
  if (kind == yarn)
    allow({"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"});
  if (multimodal) allow({"mrope_section", "mrope_interleaved"});
  for (const auto& [key, value] : rope.object().items()) {
    if (!value.is_null() && std::ranges::count(known, key) == 0) {
      rope.refuse(key, "wrapq does not implement that key for this kind of RoPE");
    }
  }
}

double positive_rope_number(const ConfigSection& rope, const std::string& key) {
  const auto number = rope.number(key).value_or(0);
  if (number == 0) rope.refuse(key, "this kind of RoPE needs it above 0");
  return number;
}

/// The section that decides `key`: `first` if it has a value for it.
const ConfigSection& deciding_section(const char* key, const ConfigSection& first,
                                      const ConfigSection& second) {
  return first.value(key).is_null() ? second : first;
}

void read_llama3_rope(const ConfigSection& rope, RopeConfig& config) {
  config.factor = positive_rope_number(rope, "factor");
  config.low_frequency_factor = positive_rope_number(rope, "low_freq_factor");
  config.high_frequency_factor = positive_rope_number(rope, "high_freq_factor");
  if (config.high_frequency_factor < config.low_frequency_factor) {
    rope.refuse("high_freq_factor", "it must not be below low_freq_factor");
  }
}

/// YaRN's temperature (Peng et al. 2023): 0.1 ln(factor) + 1, which DeepSeek's `mscale` weighs.
double yarn_temperature(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

void read_yarn_rope(const ConfigSection& rope, int64_t max_positions, RopeConfig& config) {
  const bool implied = rope.has("factor") && rope.value("factor").is_null();
  config.factor = implied ? static_cast<double>(max_positions) / static_cast<double>(config.original_length)
                          : positive_rope_number(rope, "factor");
  // In transformers a zero means unset, for these four.
  if (const auto fast = rope.number("beta_fast").value_or(0); fast != 0) config.beta_fast = fast;
  if (const auto slow = rope.number("beta_slow").value_or(0); slow != 0) config.beta_slow = slow;
  const auto mscale = rope.number("mscale").value_or(0);
  const auto all_dim = rope.number("mscale_all_dim").value_or(0);
  const auto temperature = mscale != 0 && all_dim != 0 ? yarn_temperature(config.factor, mscale) /
                                                             yarn_temperature(config.factor, all_dim)
                                                       : yarn_temperature(config.factor, 1);
  config.attention_factor = rope.number("attention_factor").value_or(temperature);
  config.truncate = rope.flag("truncate").value_or(!rope.has("truncate"));
}

std::vector<int64_t> read_rope_sections(const ConfigSection& rope) {
  if (!rope.flag("mrope_interleaved").value_or(true)) {
    rope.refuse("mrope_interleaved", "wrapq implements only interleaved multimodal positions");
  }
  auto sections = rope.integers("mrope_section", 0, 1 << 16).value_or(std::vector<int64_t>{24, 20, 20});
  if (sections.size() != 3) rope.refuse("mrope_section", "it must hold three sizes: time, height and width");
  return sections;
}

}  // namespace

RopeConfig read_rope_config(const ConfigSection& model, const RopeDefaults& defaults) {
  using enum RopeConfig::Kind;
  const auto rope = model.child(model.value("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  RopeConfig config;
  config.kind = rope_kind(rope);
  refuse_unknown_rope_keys(rope, config.kind, defaults.multimodal);

  const char* partial = "partial_rotary_factor";
  if (const auto& section = deciding_section(partial, rope, model);
      section.number(partial).value_or(1) != 1) {
    section.refuse(partial, "wrapq rotates whole heads only");
  }
  const auto& base = deciding_section("rope_theta", rope, model);
  config.theta = base.number("rope_theta").value_or(defaults.theta);
  if (config.theta <= 1) base.refuse("rope_theta", "it must be above 1");

  if (config.kind == llama3 || config.kind == yarn) {
    const char* key = "original_max_position_embeddings";
    config.original_length = deciding_section(key, model, rope)
                                 .integer(key, 1, ConfigSection::kMaxLength)
                                 .value_or(defaults.max_positions);
  }
  if (config.kind == linear) config.factor = positive_rope_number(rope, "factor");
  if (config.kind == llama3) read_llama3_rope(rope, config);
  if (config.kind == yarn) read_yarn_rope(rope, defaults.max_positions, config);
  if (defaults.multimodal) config.sections = read_rope_sections(rope);
  return config;
}

}  // namespace wrapq
