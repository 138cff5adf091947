#include <algorithm>

#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {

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
  const Layer* head = model_->lm_head ? model_->lm_head->layer() : nullptr;
  if (head != nullptr && (head->input_site.observes() || head->output_site.observes())) {
    model_->forward(inputs);
  } else {
    model_->decode(inputs);
  }
}

std::vector<Batch> DecoderModel::sample_data(const Progress& progress) {
  if (!model_->lm_head) return {};
  const std::vector<Tensor> rows = sample_text(*model_, sampling, progress).split(1);
  return {rows.begin(), rows.end()};
}

}  // namespace wrapq
