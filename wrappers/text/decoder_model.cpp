#include <ATen/ops/stack.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {

namespace {

/// The tokens of one row at `indices`, as a batch of one.
Batch tokens_of(const TextInputs& inputs, int64_t row, const Tensor& indices) {
  Batch sample;
  const auto take = [&](const char* name, const Tensor& tensor, int64_t batch_axis) {
    if (!tensor.defined()) return;
    sample.kwargs[name] = tensor.narrow(batch_axis, tensor.size(batch_axis) > 1 ? row : 0, 1)
                              .index_select(batch_axis + 1, indices);
  };
  take("input_ids", inputs.input_ids, 0);
  take("inputs_embeds", inputs.inputs_embeds, 0);
  take("position_ids", inputs.position_ids,
       inputs.position_ids.defined() ? inputs.position_ids.dim() - 2 : 0);
  take("visual_pos_masks", inputs.visual_pos_masks, 0);
  if (!inputs.deepstack_visual_embeds.empty() && inputs.visual_pos_masks.defined()) {
    const Tensor& where = inputs.visual_pos_masks;
    const Tensor feature_of =
        where.flatten().cumsum(0).sub(1).view(where.sizes())[row].index_select(0, indices);
    sample.kwargs["deepstack_visual_embeds"] =
        at::stack(inputs.deepstack_visual_embeds)
            .index_select(1, feature_of.masked_select(sample.kwargs["visual_pos_masks"][0]));
  }
  return sample;
}

const Tensor& tokens_in(const TextInputs& inputs) {
  const Tensor& tokens = inputs.input_ids.defined() ? inputs.input_ids : inputs.inputs_embeds;
  if (!tokens.defined() || tokens.dim() < 2)
    fail("a text model takes input_ids of [batch, length], or inputs_embeds.");
  return tokens;
}

}  // namespace

TextInputs TextInputs::from_batch(const Batch& batch) {
  TextInputs inputs;
  Tensor stacked;
  Tensor unused;
  const std::vector<std::pair<std::string, Tensor*>> fields{
      {"input_ids", &inputs.input_ids},
      {"attention_mask", &inputs.attention_mask},
      {"position_ids", &inputs.position_ids},
      {"inputs_embeds", &inputs.inputs_embeds},
      {"visual_pos_masks", &inputs.visual_pos_masks},
      {"deepstack_visual_embeds", &stacked},
      // Tokenizers and collators add these, and a decoder's activations do not depend on them.
      {"labels", &unused},
      {"token_type_ids", &unused},
  };
  if (batch.args.size() > 3)
    fail("a text model takes at most ids, a mask and positions, not {} tensors.", batch.args.size());
  for (size_t i = 0; i < batch.args.size(); ++i) *fields[i].second = batch.args[i];
  for (const auto& argument : batch.kwargs) {
    const auto field =
        std::find_if(fields.begin(), fields.end(), [&](const auto& f) { return f.first == argument.first; });
    if (field == fields.end())
      fail("a text model has no input '{}'. It takes 'input_ids' and 'attention_mask'.", argument.first);
    *field->second = argument.second;
  }
  for (Tensor* tokens : {&inputs.input_ids, &inputs.attention_mask, &inputs.position_ids}) {
    if (tokens->defined() && tokens->dim() == 1) *tokens = tokens->unsqueeze(0);
  }
  if (stacked.defined()) inputs.deepstack_visual_embeds = stacked.unbind(0);
  return inputs;
}

DecoderModel::DecoderModel(const std::shared_ptr<QuantTextModelImpl>& model)
    : ModuleModel(
          {{"", model}},
          [model](const Batch& batch) { return std::vector{model->forward(TextInputs::from_batch(batch))}; }),
      model_(model) {}

void DecoderModel::observe(const Batch& batch) {
  const TextInputs inputs = TextInputs::from_batch(batch);
  if (inputs.input_ids.defined() && inputs.input_ids.numel() == 0) return;
  if (model_->head_observes()) {
    model_->forward(inputs);
  } else {
    model_->decode(inputs);
  }
}

std::vector<Batch> DecoderModel::split(const Batch& batch) {
  const TextInputs inputs = TextInputs::from_batch(batch);
  const Tensor& tokens = tokens_in(inputs);
  if (tokens.numel() == 0) return {};
  {
    // Bad input is named here, with its batch, and not in the middle of a step.
    const DisabledScope unobserved(quantizers(*this));
    TextStream stream = model_->begin(inputs);
    model_->mask_for(0, stream);
    if (!stream.hidden.isfinite().all().item<bool>())
      fail("NaN or infinity at '{}', and steps need finite values.", model_->input.name);
  }
  Tensor real = real_tokens(inputs.attention_mask, 0, tokens.size(1));
  real = (real.defined() ? real : tokens.new_ones({1}, at::kBool)).expand({tokens.size(0), tokens.size(1)});
  std::vector<Batch> samples;
  for (int64_t row = 0; row < tokens.size(0); ++row) {
    const Tensor indices = real[row].nonzero().flatten();
    if (indices.numel() > 0) samples.push_back(tokens_of(inputs, row, indices));
  }
  return samples;
}

Batch DecoderModel::shortened(const Batch& sample) {
  constexpr int64_t kTrialTokens = 128;
  const TextInputs inputs = TextInputs::from_batch(sample);
  const Tensor& tokens = tokens_in(inputs);
  return tokens_of(inputs, 0,
                   tokens.new_ones({std::min(tokens.size(1), kTrialTokens)}, at::kLong).cumsum(0).sub(1));
}

std::string DecoderModel::describe() const {
  const TextConfig& c = model_->config();
  const RopeConfig& r = c.rope;
  return fmt::format(
      "{}", std::tuple(c.heads, c.kv_heads, c.norm_epsilon, c.activation, c.windows, static_cast<int>(r.kind),
                       r.theta, r.factor, r.original_length, r.low_frequency_factor, r.high_frequency_factor,
                       r.beta_fast, r.beta_slow, r.truncate, r.attention_factor, r.sections));
}

std::vector<Batch> DecoderModel::sample_data(const Progress& progress) {
  if (!model_->lm_head) return {};
  const std::vector<Tensor> rows = sample_text(*model_, sampling, progress).split(1);
  return {rows.begin(), rows.end()};
}

}  // namespace wrapq
