#include "wrapq/wrappers/text/config.h"

#include <cmath>

#include "support/refusal.h"

namespace wrapq {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

TextConfig config_of(const std::string& type, const std::string& keys = "") {
  return TextConfig::from_json(
      fmt::format(R"({{"model_type":"{}"{}{}}})", type, keys.empty() ? "" : ",", keys));
}

RopeConfig rope_of(const std::string& keys) {
  return config_of("llama", R"("rope_parameters":{)" + keys + "}").rope;
}

TEST(TextConfig, HeadsFollowTheFamily) {
  const std::string sizes = R"("hidden_size":1024,"num_attention_heads":64)";
  EXPECT_EQ(config_of("llama", sizes).kv_heads, 64);
  EXPECT_EQ(config_of("mistral", sizes).kv_heads, 8);
  EXPECT_EQ(config_of("qwen2", sizes).kv_heads, 32);
  EXPECT_EQ(config_of("qwen2", sizes + R"(,"num_key_value_heads":null)").kv_heads, 64);
  EXPECT_EQ(config_of("qwen2", sizes).head_dim, 16);
  EXPECT_EQ(config_of("qwen3", sizes).head_dim, 128);
  EXPECT_TRUE(config_of("qwen3").qk_norm);
  EXPECT_FALSE(config_of("qwen2").qk_norm);
}

TEST(TextConfig, BiasesFollowTheFamily) {
  const auto biases = [](const std::string& type) {
    const auto config = config_of(type, R"("attention_bias":true,"mlp_bias":true)");
    return std::vector{config.qkv_bias, config.output_bias, config.mlp_bias};
  };
  EXPECT_THAT(biases("llama"), ElementsAre(true, true, true));
  EXPECT_THAT(biases("mistral"), ElementsAre(false, false, false));
  EXPECT_THAT(biases("qwen2"), ElementsAre(true, false, false));
  EXPECT_THAT(biases("qwen3"), ElementsAre(true, true, false));
}

TEST(TextConfig, WindowsFollowTheFamily) {
  const std::string keys = R"("num_hidden_layers":3,"sliding_window":5,"max_window_layers":1)";
  const std::string sliding = keys + R"(,"use_sliding_window":true)";
  const std::string types = R"(,"layer_types":["sliding_attention","full_attention","sliding_attention"])";
  EXPECT_THAT(config_of("mistral").windows, Each(4096));
  EXPECT_THAT(config_of("mistral", R"("sliding_window":null)").windows, Each(0));
  EXPECT_THAT(config_of("qwen2", keys).windows, ElementsAre(0, 0, 0));
  EXPECT_THAT(config_of("qwen2", sliding).windows, ElementsAre(0, 5, 5));
  EXPECT_THAT(config_of("qwen3", sliding + types).windows, ElementsAre(5, 0, 5));
  EXPECT_REFUSED(config_of("qwen3", keys + types), "no sliding_window is in use");
  EXPECT_REFUSED(config_of("mistral", keys + types), "'layer_types'");
  EXPECT_REFUSED(config_of("llama", keys), "'sliding_window'");
}

TEST(TextConfig, ReadsTheTextModelOfQwen3Vl) {
  const auto config = config_of("qwen3_vl", R"("tie_word_embeddings":true,"vision_config":{"hidden_size":7},
      "text_config":{"hidden_size":64,"eos_token_id":[5,6],"tie_word_embeddings":false})");
  EXPECT_EQ(config.hidden_size, 64);
  EXPECT_TRUE(config.tied_head);
  EXPECT_EQ(config.rope.theta, 500000);
  EXPECT_THAT(config.rope.sections, ElementsAre(24, 20, 20));
  EXPECT_THAT(config.eos_tokens, ElementsAre(5, 6));
  EXPECT_REFUSED(config_of("qwen3_vl", R"("text_config":{"rope_scaling":{"mrope_interleaved":false}})"),
                 "'text_config.rope_scaling.mrope_interleaved' is false");
}

TEST(TextConfig, ReadsOldAndNewRopeAlike) {
  for (
      const char* keys :
      {R"("rope_theta":500,"rope_scaling":{"type":"linear","factor":2})",
       R"("rope_theta":500,"rope_scaling":{"rope_type":"linear","factor":2.0})",
       R"("rope_theta":9,"rope_scaling":null,"rope_parameters":{"rope_type":"linear","factor":2,"rope_theta":500})"}) {
    const auto rope = config_of("llama", keys).rope;
    EXPECT_EQ(rope.kind, RopeConfig::Kind::linear);
    EXPECT_EQ(rope.theta, 500);
    EXPECT_EQ(rope.factor, 2);
  }
}

TEST(TextConfig, FillsInYarn) {
  const std::string yarn = R"("rope_type":"yarn","factor":4)";
  EXPECT_EQ(rope_of(yarn).original_length, 2048);
  EXPECT_DOUBLE_EQ(rope_of(yarn).attention_factor, 1 + 0.1 * std::log(4));
  EXPECT_DOUBLE_EQ(rope_of(yarn + R"(,"mscale":3)").attention_factor, 1 + 0.1 * std::log(4));
  EXPECT_DOUBLE_EQ(rope_of(yarn + R"(,"mscale":3,"mscale_all_dim":2)").attention_factor,
                   (1 + 0.3 * std::log(4)) / (1 + 0.2 * std::log(4)));
  EXPECT_EQ(rope_of(yarn + R"(,"attention_factor":1.5)").attention_factor, 1.5);
  EXPECT_EQ(rope_of(R"("type":"yarn","factor":null,"original_max_position_embeddings":256)").factor, 8);
}

TEST(TextConfig, PassesHarmlessKeysAndPlaceholderTokens) {
  const auto config =
      config_of("llama", R"("is_llama_config":true,"rope_interleaved":false,"pretraining_tp":1,
      "partial_rotary_factor":1.0,"quantization_config":null,"bos_token_id":-1,"eos_token_id":null)");
  EXPECT_FALSE(config.bos_token);
  EXPECT_THAT(config.eos_tokens, IsEmpty());
  EXPECT_EQ(TextConfig::from_json("\xef\xbb\xbf{\"model_type\":\"llama\"}\r\n").bos_token, 1);
}

TEST(TextConfig, RefusesByName) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"partial_rotary_factor", "0.5"},
      {"rope_interleaved", "true"},
      {"quantization_config", R"({"bits":4})"},
      {"is_causal", "false"},
      {"use_bidirectional_attention", "true"},
      {"per_layer_config", R"({"0":{"head_dim":8}})"},
      {"final_logit_softcapping", "30.0"},
      {"logit_scale", "0.5"},
      {"hidden_act", R"("relu2")"},
      {"layer_types", R"(["full_attention"])"},
      {"hidden_size", R"("64")"},
      {"hidden_size", "null"},
      {"vocab_size", "0"},
      {"num_hidden_layers", "1000000000"},
      {"num_hidden_layers", "18446744073709551615"},
      {"num_attention_heads", "2.5"},
      {"num_key_value_heads", "5"},
      {"head_dim", "7"},
      {"rms_norm_eps", "-1"},
      {"tie_word_embeddings", "1"},
      {"rope_theta", "0"},
      {"rope_scaling", R"("linear")"},
      {"eos_token_id", R"(["a"])"}};
  for (const auto& [key, value] : cases) {
    const auto keys = fmt::format(R"("{}":{})", key, value);
    EXPECT_REFUSED(config_of("llama", keys), fmt::format("'{}' is {}", key, value));
  }
  EXPECT_REFUSED(config_of("gemma"), R"('model_type' is "gemma")");
  EXPECT_REFUSED(config_of("qwen3", R"("num_hidden_layers":1,"layer_types":["linear_attention"])"),
                 R"(implement "linear_attention")");
  EXPECT_REFUSED(rope_of(R"("rope_type":"dynamic","factor":2)"), "dynamic");
  EXPECT_REFUSED(rope_of(R"("type":"longrope")"), "longrope");
  EXPECT_REFUSED(rope_of(R"("rope_type":"linear")"), "'rope_parameters.factor' is absent");
  EXPECT_REFUSED(rope_of(R"("mrope_section":[1,2,3])"), "'rope_parameters.mrope_section'");
  EXPECT_REFUSED(TextConfig::from_json("{\"model_type\":"), "config.json is not valid JSON");
  EXPECT_REFUSED(TextConfig::from_json("{}"), "'model_type' is absent");
}

}  // namespace
}  // namespace wrapq
