#include "wrapq/wrappers/text/text_model.h"

#include <map>

#include "wrappers/text/parts.h"
#include "wrapq/core/files.h"

namespace wrapq {
namespace {

/// Past this, float32 copies of the weights are made for each call and not kept.
constexpr int64_t kMostKeptWeights = 600'000'000;

std::string decoder_prefix(const TensorMap& tensors) {
  for (const std::string prefix : {"model", "model.language_model", "language_model", ""}) {
    if (Weights(tensors, prefix)["embed_tokens"].has("weight")) return prefix;
  }
  constexpr std::string_view kTable = ".embed_tokens.weight";
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(kTable)) return name.substr(0, name.size() - kTable.size());
  }
  fail("the weights hold no 'model.embed_tokens.weight', so they are not a decoder that wrapq knows.");
}

/// Makes the plain modules along a dotted path, and returns the last.
torch::nn::Module& make_path(torch::nn::Module& root, const std::string& path) {
  if (path.empty()) return root;
  const size_t dot = path.find('.');
  const auto child = root.register_module(path.substr(0, dot), std::make_shared<torch::nn::Module>("Module"));
  return dot == std::string::npos ? *child : make_path(*child, path.substr(dot + 1));
}

Tensor head_weight(const TextConfig& config, const Weights& weights, const Tensor& table, bool at_root) {
  if (!weights["lm_head"].has("weight")) return config.tied_head && !at_root ? table : Tensor();
  const Tensor stored = weights["lm_head"].get("weight", table.sizes());
  // Some checkpoints store a tied table twice.
  const bool is_copy =
      config.tied_head && stored.dtype() == table.dtype() && (stored.is_same(table) || stored.equal(table));
  return is_copy ? table : stored;
}

}  // namespace

QuantTextModelImpl::QuantTextModelImpl(TextConfig config, const TensorMap& tensors)
    : Wrapper("QuantTextModel"), config_(std::move(config)), prefix_(decoder_prefix(tensors)) {
  const Weights weights(tensors, prefix_);
  torch::nn::Module& decoder = make_path(*this, prefix_);
  const Tensor table = weights["embed_tokens"].get("weight", {config_.vocab_size, config_.hidden_size});
  embed_tokens = decoder.register_module("embed_tokens", QuantEmbedding(table));
  // Callers may mix images into the embeddings, so the stream's first quantizer comes after that.
  embed_tokens->remove_site(embed_tokens->layer()->output_site);
  register_site(prefix_.empty() ? "input_quantizer" : prefix_ + ".input_quantizer", input);
  torch::nn::Module& stack = make_path(decoder, "layers");
  for (int64_t i = 0; i < config_.layers; ++i) {
    const std::string name = std::to_string(i);
    layers.emplace_back(
        stack.register_module(name, QuantDecoderLayer(config_, weights["layers"][name], i, false)));
  }
  norm =
      decoder.register_module("norm", load_norm(weights["norm"], config_.hidden_size, config_.norm_epsilon));
  rotary_emb = decoder.register_module("rotary_emb", QuantRotaryEmbedding(config_.rope, config_.head_dim));
  causal_mask = decoder.register_module("causal_mask", QuantCausalMask());
  if (const Tensor head = head_weight(config_, Weights(tensors), table, prefix_.empty()); head.defined()) {
    lm_head = register_module("lm_head", QuantLinear(head));
    lm_head->mark_as_head();
  }

  int64_t count = 0;
  for (const Tensor& parameter : parameters()) count += parameter.numel();
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* layer = module->as<WeightedWrapper>()) layer->keeps_float_weight = count <= kMostKeptWeights;
  }
}

TextStream QuantTextModelImpl::begin(const TextInputs& inputs) {
  if (inputs.input_ids.defined() == inputs.inputs_embeds.defined()) {
    fail("a text model takes either input_ids or inputs_embeds.");
  }
  TextStream stream{.inputs = inputs};
  stream.hidden = inputs.input_ids.defined()
                      ? embed_tokens->forward(inputs.input_ids, norm->weight().scalar_type())
                      : inputs.inputs_embeds;
  if (stream.hidden.dim() != 3 || stream.hidden.size(2) != config_.hidden_size ||
      stream.hidden.numel() == 0) {
    fail(
        "a text model takes input_ids of [batch, length] or inputs_embeds of [batch, length, {}], not empty.",
        config_.hidden_size);
  }
  const int64_t past = inputs.cache != nullptr ? inputs.cache->length(0) : 0;
  if (is_calibrating()) stream.real = real_tokens(inputs.attention_mask, past, stream.hidden.size(1));
  const PaddingScope padding(stream.real);
  stream.hidden = input(stream.hidden);
  const Tensor& positions = inputs.position_ids;
  if (positions.defined() && positions.size(-1) != stream.hidden.size(1)) {
    fail("there are {} position_ids in a row for {} tokens.", positions.size(-1), stream.hidden.size(1));
  }
  const int64_t position_rows = positions.defined() && positions.dim() > 1 ? positions.size(-2) : 1;
  if (position_rows != 1 && position_rows != stream.hidden.size(0))
    fail("there are {} rows of position_ids for {} rows of tokens.", position_rows, stream.hidden.size(0));
  stream.rope =
      positions.defined() ? rotary_emb(stream.hidden, positions) : rotary_emb->slice(stream.hidden, past);
  return stream;
}

const AttentionMask& QuantTextModelImpl::mask_for(int64_t layer, TextStream& stream) {
  const int64_t window = config_.windows.at(layer);
  if (const auto made = stream.masks.find(window); made != stream.masks.end()) return made->second;
  MaskRequest request{stream.inputs.attention_mask, {}, stream.inputs.cache, layer, window};
  const Tensor& positions = stream.inputs.position_ids;
  if (positions.defined() && positions.dim() == 2) request.positions = positions;
  if (positions.defined() && positions.dim() == 3 && positions.size(0) == 4) request.positions = positions[0];
  for (const auto& each : layers) request.explicit_scores |= each->self_attn->needs_explicit_scores();
  return stream.masks[window] = causal_mask(stream.hidden, request);
}

void QuantTextModelImpl::add_visual_features(int64_t layer, TextStream& stream) const {
  const TextInputs& inputs = stream.inputs;
  if (layer >= std::ssize(inputs.deepstack_visual_embeds)) return;
  if (!inputs.visual_pos_masks.defined()) fail("deepstack_visual_embeds need visual_pos_masks.");
  const Tensor features =
      apply_transform(input.transform, inputs.deepstack_visual_embeds[layer].to(stream.hidden.options()));
  stream.hidden = stream.hidden.index_put({inputs.visual_pos_masks.to(stream.hidden.device())}, features,
                                          /*accumulate=*/true);
}

Tensor QuantTextModelImpl::end(const TextStream& stream) {
  const PaddingScope padding(stream.real);
  return norm(apply_transform(inverse_transform(input.transform), stream.hidden));
}

bool QuantTextModelImpl::head_observes() {
  return lm_head && (lm_head->layer()->input_site.observes() || lm_head->layer()->output_site.observes());
}

TextOutputs QuantTextModelImpl::decode(const TextInputs& inputs) {
  TextStream stream = begin(inputs);
  const PaddingScope padding(stream.real);
  TextOutputs outputs;
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    // As in transformers, a layer's hidden state is without the visual features that follow it.
    if (inputs.output_hidden_states) {
      outputs.hidden_states.push_back(apply_transform(inverse_transform(input.transform), stream.hidden));
    }
    if (layer > 0) add_visual_features(layer - 1, stream);
    stream.hidden = layers[layer]->decode(stream.hidden, stream.rope, mask_for(layer, stream), inputs.cache);
  }
  add_visual_features(config_.layers - 1, stream);
  outputs.last_hidden_state = end(stream);
  if (inputs.output_hidden_states) outputs.hidden_states.push_back(outputs.last_hidden_state);
  return outputs;
}

Tensor QuantTextModelImpl::forward(const TextInputs& inputs) {
  const int64_t past = inputs.cache != nullptr ? inputs.cache->length(0) : 0;
  const Tensor hidden = decode(inputs).last_hidden_state;
  const PaddingScope padding(is_calibrating() ? real_tokens(inputs.attention_mask, past, hidden.size(1))
                                              : Tensor());
  return lm_head ? lm_head(hidden) : hidden;
}

Tensor QuantTextModelImpl::forward(const Tensor& input_ids, const Tensor& attention_mask,
                                   const Tensor& position_ids, KvCache* cache) {
  return forward(TextInputs{.input_ids = input_ids,
                            .attention_mask = attention_mask,
                            .position_ids = position_ids,
                            .cache = cache});
}

QuantTextModel QuantTextModel::from_pretrained(const std::filesystem::path& folder, at::ScalarType dtype) {
  constexpr int64_t kLargestConfig = 16 << 20;
  TextConfig config = TextConfig::from_json(read_text(folder / "config.json", kLargestConfig));
  TensorMap tensors = read_pretrained_weights(folder);
  for (auto& [name, tensor] : tensors) {
    if (tensor.dim() == 1 && tensor.is_floating_point()) tensor = tensor.to(dtype);
  }
  // Of two tied tensors, a file may keep either.
  if (config.tied_head && tensors.contains("lm_head.weight") && tensors.contains("model.norm.weight"))
    tensors.try_emplace("model.embed_tokens.weight", tensors.at("lm_head.weight"));
  QuantTextModel model(std::move(config), tensors);
  model->eval();
  return model;
}

}  // namespace wrapq
