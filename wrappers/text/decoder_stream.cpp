// A text model as steps see it: four groups a layer, which a stream passes one at a time.
#include "wrappers/text/calibrating.h"

namespace wrapq {
namespace {

enum class Stage : std::uint8_t { attention_in, attention_out, mlp_in, mlp_out };
constexpr size_t kStages = 4;

Stage stage_of(size_t group) { return static_cast<Stage>(group % kStages); }

/// Only the residual stream is carried from group to group. The rest is computed from it.
class DecoderStream : public Stream {
 public:
  DecoderStream(QuantTextModelImpl& model, const TextInputs& inputs, at::Device device)
      : model_(model), text_(begin_in_float(model, inputs, device)) {}

  Tensor input(size_t group, int64_t budget) override {
    const Tensor x = kept_.defined() ? kept_ : compute_input(group);
    const bool is_costly = stage_of(group) == Stage::attention_out || stage_of(group) == Stage::mlp_out;
    if (is_costly && static_cast<int64_t>(x.nbytes()) <= budget) kept_ = x;
    return x.flatten(0, 1);
  }

  void advance(size_t group) override {
    if (stage_of(group) == Stage::attention_in || stage_of(group) == Stage::mlp_in) return;
    const Tensor x = kept_.defined() ? std::exchange(kept_, {}) : compute_input(group);
    const PaddingScope padding(text_.real);
    QuantDecoderLayer& layer = model_.layers[group / kStages];
    text_.hidden = stage_of(group) == Stage::attention_out ? layer->add_attention(text_.hidden, x)
                                                           : layer->add_mlp(text_.hidden, x);
  }

  void finish() override {
    add_visual_features_before(model_.config().layers);
    const Tensor last = model_.end(text_);
    const PaddingScope padding(text_.real);
    if (model_.head_observes()) model_.lm_head(last.to(model_.lm_head->weight().device()));
    text_ = {};
  }

  Tensor residual() const override { return text_.hidden.flatten(0, 1); }

 private:
  Tensor compute_input(size_t group) {
    const auto index = static_cast<int64_t>(group / kStages);
    add_visual_features_before(index);
    const PaddingScope padding(text_.real);
    QuantDecoderLayer& layer = model_.layers[index];
    if (stage_of(group) >= Stage::mlp_in) {
      const Tensor normed = layer->post_attention_layernorm(text_.hidden);
      return stage_of(group) == Stage::mlp_in ? normed : layer->mlp->expand(normed);
    }
    Tensor normed = layer->input_layernorm(text_.hidden);
    if (stage_of(group) == Stage::attention_in) return normed;
    // A mask grows with the square of the length, so it is not kept for every sample.
    const AttentionMask mask = model_.mask_for(index, text_);
    text_.masks.clear();
    return layer->self_attn->attend(normed, text_.rope, mask, nullptr);
  }

  /// Done as late as possible, so that the stream after an MLP differs from that before by the MLP alone.
  void add_visual_features_before(int64_t layer) {
    while (visual_layers_ < layer) model_.add_visual_features(visual_layers_++, text_);
  }

  QuantTextModelImpl& model_;
  TextStream text_;
  Tensor kept_;
  int64_t visual_layers_ = 0;
};

Group readers_of(QuantRMSNorm& norm, std::vector<Layer*> layers) {
  return {.layers = std::move(layers), .fold = [&norm](const Tensor& factor) {
            norm->gain.transform.push_back({ChannelOp::Kind::divide, factor});
          }};
}

/// Each channel of `writer`'s input is one of `source`'s outputs, scaled or mixed over tokens. Under grouped
/// queries, each run of `width` outputs stands `repeats` times in a row.
Group writer_after(Layer* source, Layer* writer, int64_t repeats, int64_t width) {
  Group group{.layers = {writer}, .writes_residual = true};
  if (!source->can_divide_outputs()) return group;
  group.fold = [=](const Tensor& factor) {
    source->divide_outputs(factor.view({-1, repeats, width}).select(1, 0).flatten());
  };
  if (repeats == 1) return group;
  group.tie = [=](const Tensor& values) {
    return values.view({-1, repeats, width}).amax(1, /*keepdim=*/true).expand({-1, repeats, width}).flatten();
  };
  return group;
}

}  // namespace

TextStream begin_in_float(QuantTextModelImpl& model, const TextInputs& inputs, at::Device device) {
  TextStream text = model.begin(inputs);
  for (Tensor* tensor : {&text.hidden, &text.rope.cos, &text.rope.sin})
    *tensor = tensor->to(device, at::kFloat);
  for (Tensor* tensor : {&text.inputs.attention_mask, &text.inputs.position_ids}) {
    if (tensor->defined()) *tensor = tensor->to(device);
  }
  return text;
}

std::vector<Group> DecoderModel::groups() {
  const TextConfig& config = model_->config();
  std::vector<Group> result;
  for (QuantDecoderLayer& layer : model_->layers) {
    QuantAttention& attention = layer->self_attn;
    QuantMlp& mlp = layer->mlp;
    result.push_back(
        readers_of(layer->input_layernorm,
                   {attention->q_proj->layer(), attention->k_proj->layer(), attention->v_proj->layer()}));
    result.push_back(writer_after(attention->v_proj->layer(), attention->o_proj->layer(),
                                  config.heads / config.kv_heads, config.head_dim));
    result.push_back(
        readers_of(layer->post_attention_layernorm, {mlp->gate_proj->layer(), mlp->up_proj->layer()}));
    result.push_back(writer_after(mlp->up_proj->layer(), mlp->down_proj->layer(), 1, 1));
  }
  return result;
}

std::optional<ResidualStream> DecoderModel::residual_stream() {
  ResidualStream stream{.entry = &model_->input};
  const std::vector<Group> all = groups();
  size_t group = 0;
  for (QuantDecoderLayer& layer : model_->layers) {
    for (Site* gain : {&layer->input_layernorm->gain, &layer->post_attention_layernorm->gain}) {
      stream.branches.push_back({gain, all[group].layers, all[group + 1].layers.front()});
      group += 2;
    }
    QuantAttention& attention = layer->self_attn;
    stream.heads.push_back({attention->v_proj->layer(), attention->o_proj->layer(), &attention->query,
                            &attention->key, model_->config().head_dim});
  }
  return stream;
}

std::unique_ptr<Stream> DecoderModel::open(const Batch& batch, at::Device device) {
  const TextInputs inputs = TextInputs::from_batch(batch);
  if (inputs.input_ids.defined() && inputs.input_ids.numel() == 0) return nullptr;
  return std::make_unique<DecoderStream>(*model_, inputs, device);
}

}  // namespace wrapq
