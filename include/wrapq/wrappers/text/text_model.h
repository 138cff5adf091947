#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "wrapq/wrappers/embedding.h"
#include "wrapq/wrappers/module_model.h"
#include "wrapq/wrappers/text/decoder_layer.h"

namespace wrapq {

/// A text model's arguments, named as in transformers. One of `input_ids` and `inputs_embeds` is given.
struct WRAPQ_API TextInputs {
  /// Positional tensors are ids, mask and positions. Deepstack features come stacked along a first axis.
  static TextInputs from_batch(const Batch& batch);

  Tensor input_ids;
  Tensor attention_mask;
  Tensor position_ids;
  Tensor inputs_embeds;
  /// Bool [batch, length]: where `deepstack_visual_embeds[i]` is added after layer i.
  Tensor visual_pos_masks;
  std::vector<Tensor> deepstack_visual_embeds;
  KvCache* cache = nullptr;
  bool output_hidden_states = false;
};

struct TextOutputs {
  /// After the final norm.
  Tensor last_hidden_state;
  /// If asked for: each layer's input, then `last_hidden_state`.
  std::vector<Tensor> hidden_states;
};

/// One batch on its way through the layers, with the tables and masks that they share.
struct TextStream {
  TextInputs inputs;
  Tensor hidden;
  /// While calibrating, bool [batch, length] if there may be padding.
  Tensor real;
  RopeTables rope;
  /// By window.
  std::map<int64_t, AttentionMask> masks;
};

/// A whole decoder, with its head if it has one. It computes in the type of its final norm's weight.
class WRAPQ_API QuantTextModelImpl : public Wrapper {
 public:
  /// `tensors` are named as in a transformers checkpoint, and the modules are named after them: the decoder
  /// may be at the root or under `model`, `model.language_model` or `language_model`. They are not copied.
  QuantTextModelImpl(TextConfig config, const TensorMap& tensors);

  /// The logits, or the last hidden state if there is no head.
  Tensor forward(const Tensor& input_ids, const Tensor& attention_mask = {}, const Tensor& position_ids = {},
                 KvCache* cache = nullptr);
  Tensor forward(const TextInputs& inputs);
  /// Everything but the head.
  TextOutputs decode(const TextInputs& inputs);
  /// `decode` in parts, to take many batches through one layer at a time.
  TextStream begin(const TextInputs& inputs);
  const AttentionMask& mask_for(int64_t layer, TextStream& stream);
  /// Adds the visual features that belong after `layer`, if there are any.
  void add_visual_features(int64_t layer, TextStream& stream) const;
  /// The last hidden state.
  Tensor end(const TextStream& stream);
  /// Whether a quantizer of the head's input or output is waiting for data.
  bool head_observes();

  const TextConfig& config() const { return config_; }
  /// The dotted name of the module that holds `embed_tokens`, `layers` and `norm`.
  const std::string& prefix() const { return prefix_; }

  QuantEmbedding embed_tokens{nullptr};
  QuantRotaryEmbedding rotary_emb{nullptr};
  QuantCausalMask causal_mask{nullptr};
  std::vector<QuantDecoderLayer> layers;
  QuantRMSNorm norm{nullptr};
  /// Empty if the model has no head.
  QuantLinear lm_head{nullptr};
  /// Where the residual stream begins. Its transform is undone wherever hidden states come out.
  Site input{Role::other};

 private:
  TextConfig config_;
  std::string prefix_;
};

class WRAPQ_API QuantTextModel : public torch::nn::ModuleHolder<QuantTextModelImpl> {
 public:
  using torch::nn::ModuleHolder<QuantTextModelImpl>::ModuleHolder;

  /// Reads `config.json` and maps the safetensors files. Matrices stay in their stored type, unread until
  /// they are used; the model computes in `dtype`.
  static QuantTextModel from_pretrained(const std::filesystem::path& folder,
                                        at::ScalarType dtype = at::kFloat);
};

struct SamplingOptions {
  int64_t samples = 16;
  int64_t length = 256;
  uint64_t seed = 0;
};

/// Token ids, [samples, length], that the model writes by itself. The global random state is left alone.
WRAPQ_API Tensor sample_text(QuantTextModelImpl& model, const SamplingOptions& options = {},
                             const Progress& progress = {});

/// A text model as a `Model`. Batches are read by `TextInputs::from_batch`.
class WRAPQ_API DecoderModel : public ModuleModel {
 public:
  explicit DecoderModel(const std::shared_ptr<QuantTextModelImpl>& model);

  void observe(const Batch& batch) override;
  std::vector<Batch> sample_data(const Progress& progress) override;
  std::vector<Batch> continuations(const std::vector<Batch>& samples, int64_t count,
                                   const Progress& progress) override;
  std::vector<Group> groups() override;
  bool is_sequential() const override { return true; }
  std::unique_ptr<Stream> open(const Batch& batch, at::Device device) override;
  std::vector<Batch> split(const Batch& batch) override;
  Batch shortened(const Batch& sample) override;
  bool has_gradients() const override { return !model_->lm_head.is_empty(); }
  void send_gradients(const std::vector<Batch>& samples, at::Device device, const GradientSink& sink,
                      const Progress& progress) override;
  std::optional<ResidualStream> residual_stream() override;
  std::string describe() const override;
  QuantTextModelImpl& text() const { return *model_; }

  SamplingOptions sampling;

 private:
  std::shared_ptr<QuantTextModelImpl> model_;
};

inline DecoderModel as_model(const std::shared_ptr<QuantTextModelImpl>& model) { return DecoderModel(model); }

}  // namespace wrapq
