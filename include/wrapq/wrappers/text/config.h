#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/kernels/api.h"

namespace wrapq {

/// Rotary position embedding, with every default already filled in.
struct RopeConfig {
  enum class Kind : std::uint8_t { plain, linear, llama3, yarn };

  Kind kind = Kind::plain;
  double theta = 10000;
  double factor = 1;
  /// The context length before scaling, for llama3 and YaRN.
  int64_t original_length = 0;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  /// Multiplies the cosines and sines.
  double attention_factor = 1;
  /// Multimodal positions: the frequencies given to time, height and width, interleaved. Else empty.
  std::vector<int64_t> sections;
};

/// A decoder of the Llama, Mistral, Qwen2, Qwen3 or Qwen3-VL family.
struct WRAPQ_API TextConfig {
  /// Reads the text of a `config.json`, old or new in style. What it does not implement is refused by name.
  static TextConfig from_json(const std::string& text);

  std::string model_type;
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 1e-6;
  std::string activation = "silu";
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool tied_head = false;
  /// For each layer, how many keys a query sees, itself included; 0 for all.
  std::vector<int64_t> windows;
  RopeConfig rope;
  std::optional<int64_t> bos_token;
  std::vector<int64_t> eos_tokens;
};

}  // namespace wrapq
