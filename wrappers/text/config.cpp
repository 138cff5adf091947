#include "wrapq/wrappers/text/config.h"

#include <algorithm>
#include <array>

#include "wrappers/text/rope_config.h"
#include "wrapq/wrappers/activation.h"

namespace wrapq {
namespace {

/// What a model type fixes, and transformers' defaults for the keys that its config leaves out.
struct DecoderFamily {
  enum class Biases : std::uint8_t { none, qkv, attention_option, attention_and_mlp_options };
  enum class Windows : std::uint8_t { none, every_layer, by_layer };

  std::string_view model_type;
  int64_t vocab_size;
  int64_t intermediate_size;
  int64_t max_positions;
  /// Unset: one for each query head.
  std::optional<int64_t> kv_heads;
  /// Unset: the hidden size over the heads.
  std::optional<int64_t> head_dim;
  double theta = 10000;
  Biases biases = Biases::none;
  Windows windows = Windows::none;
  bool qk_norm = false;
  bool multimodal = false;
  std::optional<int64_t> bos_token;
  std::optional<int64_t> eos_token;
};

constexpr auto kDecoderFamilies = std::to_array<DecoderFamily>({
    {.model_type = "llama",
     .vocab_size = 32000,
     .intermediate_size = 11008,
     .max_positions = 2048,
     .biases = DecoderFamily::Biases::attention_and_mlp_options,
     .bos_token = 1,
     .eos_token = 2},
    {.model_type = "mistral",
     .vocab_size = 32000,
     .intermediate_size = 14336,
     .max_positions = 131072,
     .kv_heads = 8,
     .windows = DecoderFamily::Windows::every_layer,
     .bos_token = 1,
     .eos_token = 2},
    {.model_type = "qwen2",
     .vocab_size = 151936,
     .intermediate_size = 22016,
     .max_positions = 32768,
     .kv_heads = 32,
     .biases = DecoderFamily::Biases::qkv,
     .windows = DecoderFamily::Windows::by_layer},
    {.model_type = "qwen3",
     .vocab_size = 151936,
     .intermediate_size = 22016,
     .max_positions = 32768,
     .kv_heads = 32,
     .head_dim = 128,
     .biases = DecoderFamily::Biases::attention_option,
     .windows = DecoderFamily::Windows::by_layer,
     .qk_norm = true},
    {.model_type = "qwen3_vl_text",
     .vocab_size = 151936,
     .intermediate_size = 22016,
     .max_positions = 128000,
     .kv_heads = 32,
     .head_dim = 128,
     .theta = 500000,
     .biases = DecoderFamily::Biases::attention_option,
     .qk_norm = true,
     .multimodal = true},
});

constexpr int64_t kMaxConfigWidth = 1 << 24;
constexpr int64_t kMaxConfigCount = 1 << 12;

const DecoderFamily& decoder_family(const ConfigSection& root) {
  auto name = root.text("model_type").value_or("");
  if (name == "qwen3_vl") name = "qwen3_vl_text";
  const auto* family = std::ranges::find(kDecoderFamilies, name, &DecoderFamily::model_type);
  if (family == kDecoderFamilies.end()) {
    root.refuse("model_type", "the text model implements only llama, mistral, qwen2, qwen3 and qwen3_vl");
  }
  return *family;
}

/// Refuses keys by which related models and other runtimes change the forward pass, unless they are turned
/// off.
void refuse_unimplemented_options(const ConfigSection& model) {
  const auto require = [&](std::initializer_list<const char*> keys, const nlohmann::json& off,
                           const char* rule) {
    for (const char* key : keys) {
      if (const auto value = model.value(key); !value.empty() && value != off) model.refuse(key, rule);
    }
  };
  require({"quantization_config", "compression_config", "quantization"}, false,
          "wrapq needs float weights. Start from the checkpoint that is not quantized");
  require(
      {"transformers_weights", "configuration_files"}, false,
      "wrapq reads config.json and model.safetensors, or its index, and no file that they are swapped for");
  require({"is_causal"}, true, "wrapq implements only causal attention");
  require({"use_bidirectional_attention", "is_encoder_decoder", "add_cross_attention"}, false,
          "wrapq implements only causal self-attention");
  require({"rope_interleaved", "rope_interleave", "rope_traditional", "use_mrope", "no_rope_layers", "alibi",
           "per_layer_config", "attention_chunk_size", "attn_logit_softcapping", "final_logit_softcapping",
           "clip_qkv", "attention_multiplier", "query_pre_attn_scalar", "llama_4_scaling", "scale_depth"},
          false, "wrapq does not implement that option");
  require({"logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier", "scale_emb",
           "rotary_pct"},
          1, "wrapq implements only 1");
  require({"num_experts", "num_local_experts", "n_routed_experts"}, 0, "wrapq implements only dense layers");
}

void read_decoder_sizes(const ConfigSection& model, const DecoderFamily& family, TextConfig& config) {
  const auto size = [&](const char* key, int64_t most, int64_t absent) {
    const auto found = model.integer(key, 1, most);
    if (!found && model.has(key)) model.refuse(key, "it must be an integer");
    return found.value_or(absent);
  };
  config.vocab_size = size("vocab_size", kMaxConfigWidth, family.vocab_size);
  config.hidden_size = size("hidden_size", kMaxConfigWidth, 4096);
  config.intermediate_size = size("intermediate_size", kMaxConfigWidth, family.intermediate_size);
  config.max_positions = size("max_position_embeddings", ConfigSection::kMaxLength, family.max_positions);
  config.layers = size("num_hidden_layers", kMaxConfigCount, 32);
  config.heads = size("num_attention_heads", kMaxConfigCount, 32);
}

void read_decoder_heads(const ConfigSection& model, const DecoderFamily& family, TextConfig& config) {
  const std::string key = "num_key_value_heads";
  config.kv_heads =
      (model.has(key) ? model.integer(key, 1, kMaxConfigCount) : family.kv_heads).value_or(config.heads);
  if (config.heads % config.kv_heads != 0) {
    model.refuse(key,
                 fmt::format("{} key heads do not divide {} attention heads", config.kv_heads, config.heads));
  }
  config.head_dim = model.integer("head_dim", 1, kMaxConfigCount)
                        .value_or(family.head_dim.value_or(config.hidden_size / config.heads));
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    model.refuse("head_dim",
                 fmt::format("RoPE needs heads of an even size, and these have {}", config.head_dim));
  }
}

void read_decoder_biases(const ConfigSection& model, DecoderFamily::Biases biases, TextConfig& config) {
  using enum DecoderFamily::Biases;
  const bool optional = biases == attention_option || biases == attention_and_mlp_options;
  config.output_bias = optional && model.flag("attention_bias").value_or(false);
  config.qkv_bias = biases == qkv || config.output_bias;
  config.mlp_bias = biases == attention_and_mlp_options && model.flag("mlp_bias").value_or(false);
}

std::string read_decoder_activation(const ConfigSection& model) {
  auto name = model.text("hidden_act").value_or("silu");
  try {
    const QuantActivationImpl known(name);
  } catch (const Error&) {
    model.refuse("hidden_act", "wrapq does not implement that activation");
  }
  return name;
}

/// The window of the layers that slide, or 0 if none may.
int64_t read_sliding_window(const ConfigSection& model, DecoderFamily::Windows rule, int64_t max_positions) {
  using enum DecoderFamily::Windows;
  const std::string key = "sliding_window";
  if (rule == by_layer && !model.flag("use_sliding_window").value_or(false)) return 0;
  if (!model.has(key)) return rule == none ? 0 : 4096;
  const auto window = model.integer(key, 1, ConfigSection::kMaxLength).value_or(0);
  if (rule != none) return window;
  // There transformers would cut its cache to the window but not its mask, so no one result is right.
  if (window != 0 && window < max_positions) model.refuse(key, "this model type has no sliding window");
  return 0;
}

std::vector<int64_t> read_layer_types(const ConfigSection& model, int64_t layers, int64_t window) {
  const auto types = model.value("layer_types");
  if (!types.is_array() || std::ssize(types) != layers) {
    model.refuse("layer_types", fmt::format("it must list {} layers", layers));
  }
  std::vector<int64_t> windows;
  for (const auto& type : types) {
    const bool slides = type == "sliding_attention";
    if (!slides && type != "full_attention" && type != "attention") {
      model.refuse("layer_types", fmt::format("wrapq does not implement {}", json_excerpt(type)));
    }
    if (slides && window == 0) model.refuse("layer_types", "no sliding_window is in use");
    windows.push_back(slides ? window : 0);
  }
  return windows;
}

std::vector<int64_t> read_windows(const ConfigSection& model, DecoderFamily::Windows rule,
                                  const TextConfig& config) {
  const bool by_layer = rule == DecoderFamily::Windows::by_layer;
  const auto window = read_sliding_window(model, rule, config.max_positions);
  std::vector<int64_t> windows(config.layers, window);
  if (by_layer) {
    const auto full_layers = model.integer("max_window_layers", 0, ConfigSection::kMaxLength).value_or(28);
    std::fill_n(windows.begin(), std::min(full_layers, config.layers), 0);
  }
  if (model.value("layer_types").is_null()) return windows;
  auto listed = read_layer_types(model, config.layers, window);
  if (!by_layer && listed != windows) model.refuse("layer_types", "all layers of this model type are alike");
  return listed;
}

/// Ids outside the vocabulary, such as -1, are common placeholders, and mean that there is no such token.
std::vector<int64_t> read_token_ids(const ConfigSection& model, const std::string& key,
                                    std::optional<int64_t> absent, int64_t vocab_size) {
  auto ids = model.integers(key, -ConfigSection::kMaxLength, ConfigSection::kMaxLength)
                 .value_or(std::vector<int64_t>());
  if (!model.has(key) && absent) ids = {*absent};
  std::erase_if(ids, [&](int64_t id) { return id < 0 || id >= vocab_size; });
  return ids;
}

}  // namespace

TextConfig TextConfig::from_json(const std::string& text) {
  const ConfigSection root(parse_json_object(text, "config.json"));
  const auto& family = decoder_family(root);
  TextConfig config;
  config.model_type = root.text("model_type").value_or("");
  const auto model = config.model_type == family.model_type ? root : root.child("text_config");
  refuse_unimplemented_options(root);
  refuse_unimplemented_options(model);

  read_decoder_sizes(model, family, config);
  read_decoder_heads(model, family, config);
  read_decoder_biases(model, family.biases, config);
  config.norm_epsilon = model.number("rms_norm_eps").value_or(1e-6);
  config.activation = read_decoder_activation(model);
  config.qk_norm = family.qk_norm;
  config.tied_head = root.flag("tie_word_embeddings").value_or(false);
  config.windows = read_windows(model, family.windows, config);
  config.rope = read_rope_config(model, {family.theta, config.max_positions, family.multimodal});

  const auto tokens = [&](const std::string& key, std::optional<int64_t> absent) {
    return read_token_ids(model.value(key).is_null() ? root : model, key, absent, config.vocab_size);
  };
  if (const auto first = tokens("bos_token_id", family.bos_token); !first.empty())
    config.bos_token = first[0];
  config.eos_tokens = tokens("eos_token_id", family.eos_token);
  return config;
}

}  // namespace wrapq
