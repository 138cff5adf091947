#include "wrapq/analysis/verdict.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "analysis/prediction_tally.h"
#include "analysis/tensor_errors.h"
#include "wrapq/analysis/compare.h"
#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {
namespace {

constexpr size_t kWorstTensorsNamed = 5;
/// Kept calibration batches may be large, and a few of their samples tell enough.
constexpr size_t kMostKeptSamples = 8;
/// Switching between the float and the rounded weights makes them anew, so hidden states wait for a round
/// this long.
constexpr int64_t kTokensInRound = 8192;
constexpr int64_t kLogitsInChunk = 1 << 24;
constexpr const char* kNothingToMeasure =
    "verdict: the data holds no sample. A generator can be read only once.";

using Quantizers = std::vector<std::shared_ptr<Quantizer>>;

template <class Work>
auto in_float(const Quantizers& quantizers, const Work& work) {
  const DisabledScope disabled(quantizers);
  return work();
}

/// Gathers a verdict's figures from the outputs of the float and the quantized model.
class Measurement {
 public:
  explicit Measurement(Model& model)
      : model_(model), text_(dynamic_cast<DecoderModel*>(&model)), quantizers_(quantizers(model)) {}

  void add(const Batch& sample) {
    // A copy, since a loader may fill the same buffer again.
    if (samples_++ == 0) first_ = copy_of(sample);
    if (text_ == nullptr) return add_outputs(sample);
    const TextInputs& inputs = waiting_.emplace_back(TextInputs::from_batch(sample));
    waiting_tokens_ += (inputs.input_ids.defined() ? inputs.input_ids : inputs.inputs_embeds).size(1);
    if (waiting_tokens_ >= kTokensInRound) finish_round();
  }

  Verdict result() {
    if (samples_ == 0) fail(kNothingToMeasure);
    if (text_ != nullptr) finish_round();
    if (!has_output_) fail("verdict: the model gives no float output to measure.");
    const Comparison first = comparator_.result();
    Verdict verdict{.samples = samples_,
                    .sqnr_db = first.sqnr_db,
                    .cosine = first.cosine,
                    .non_finite = first.non_finite};
    for (const Comparison& other : first.others) {
      verdict.non_finite += other.non_finite;
      if (other.sqnr_db < verdict.sqnr_db)
        std::tie(verdict.sqnr_db, verdict.cosine) = std::pair(other.sqnr_db, other.cosine);
    }
    if (text_ != nullptr && text_->text().lm_head) verdict.predictions = predictions_.result();
    verdict.worst_tensors = verdict.tensors = errors_on_first_sample();
    verdict.worst_tensors.resize(std::min(verdict.worst_tensors.size(), kWorstTensorsNamed));
    return verdict;
  }

 private:
  static Tensor padding_of(const Batch& batch) {
    const auto mask = batch.kwargs.find("attention_mask");
    return mask != batch.kwargs.end() && mask->second.defined() && mask->second.dim() == 2
               ? mask->second.ne(0)
               : Tensor();
  }

  void compare_output(size_t index, const Tensor& expected, const Tensor& actual, const Tensor& real = {}) {
    comparator_.add(fmt::format("output {}", index), expected, actual, real);
    has_output_ = true;
  }

  void add_outputs(const Batch& batch) {
    // Each run has its own copy, since a model may change its input in place.
    const auto expected = model_.run_unrounded(copy_of(batch));
    const auto actual = model_.run(copy_of(batch));
    if (expected.size() != actual.size())
      fail("the model gives {} outputs in float and {} quantized.", expected.size(), actual.size());
    const Tensor real = padding_of(batch);
    const bool skips_scalars =
        std::ranges::any_of(expected, [](const Tensor& output) { return output.dim() > 0; });
    for (size_t i = 0; i < expected.size(); ++i) {
      if (skips_scalars && expected[i].dim() == 0) continue;
      const bool by_token =
          real.defined() && expected[i].dim() > 2 && expected[i].sizes().slice(0, 2) == real.sizes();
      compare_output(i, expected[i], actual[i], by_token ? real : Tensor());
    }
  }

  std::vector<Tensor> hidden_states() {
    std::vector<Tensor> states;
    states.reserve(waiting_.size());
    for (const TextInputs& inputs : waiting_)
      states.push_back(text_->text().decode(inputs).last_hidden_state[0]);
    return states;
  }

  void finish_round() {
    const auto expected = in_float(quantizers_, [&] { return hidden_states(); });
    const auto actual = hidden_states();
    for (size_t i = 0; i < waiting_.size(); ++i) {
      if (text_->text().lm_head) {
        add_logits(expected[i], actual[i], waiting_[i].input_ids);
      } else {
        compare_output(0, expected[i], actual[i]);
      }
    }
    waiting_.clear();
    waiting_tokens_ = 0;
  }

  /// Takes one sample's hidden states through the head.
  void add_logits(const Tensor& expected, const Tensor& actual, const Tensor& ids) {
    QuantLinear& head = text_->text().lm_head;
    const int64_t rows = std::max<int64_t>(kLogitsInChunk / text_->text().config().vocab_size, 1);
    for (int64_t first = 0; first < expected.size(0); first += rows) {
      const Tensor wanted =
          in_float(quantizers_, [&] { return head(expected.slice(0, first, first + rows)); });
      const Tensor found = head(actual.slice(0, first, first + rows));
      compare_output(0, wanted, found);
      predictions_.add(wanted, found, ids.defined() ? ids[0].slice(0, first + 1, first + rows + 1) : ids);
    }
  }

  std::vector<Verdict::TensorError> errors_on_first_sample() {
    if (text_ == nullptr) return tensor_errors(model_, [&] { model_.run(first_); }, padding_of(first_));
    // Under a tap, the embedding and the head would each become floats as a whole.
    QuantTextModelImpl& text = text_->text();
    TextInputs inputs = TextInputs::from_batch(model_.shortened(first_));
    if (const Tensor ids = std::exchange(inputs.input_ids, {}); ids.defined()) {
      inputs.inputs_embeds = in_float(
          quantizers_, [&] { return text.embed_tokens->forward(ids, text.norm->weight().scalar_type()); });
    }
    return tensor_errors(model_, [&] { text.decode(inputs); });
  }

  Model& model_;
  /// Null for any other model.
  DecoderModel* text_;
  Quantizers quantizers_;
  int64_t samples_ = 0;
  Batch first_;
  std::vector<TextInputs> waiting_;
  int64_t waiting_tokens_ = 0;
  Comparator comparator_;
  bool has_output_ = false;
  PredictionTally predictions_;
};

std::vector<Batch> kept_samples(Model& model) {
  std::vector<Batch> samples;
  for (const Batch& batch : model.preparation()->held_out) {
    for (Batch& sample : model.split(batch)) samples.push_back(std::move(sample));
  }
  if (model.preparation()->recipe.steps.empty()) samples.resize(std::min(samples.size(), kMostKeptSamples));
  return samples;
}

std::vector<Batch> freshly_sampled_text(Model& model, const Progress& progress) {
  const auto* decoder = dynamic_cast<DecoderModel*>(&model);
  if (decoder == nullptr || !decoder->text().lm_head) {
    fail(
        "verdict: the model keeps no calibration sample, and only a language model with a head can make its "
        "own. Give it data.");
  }
  // Many short samples, since each token of length costs a pass over the weights.
  const SamplingOptions options{.samples = 16, .length = 48, .seed = decoder->sampling.seed + 1};
  const auto rows =
      in_float(quantizers(model), [&] { return sample_text(decoder->text(), options, progress); }).split(1);
  return {rows.begin(), rows.end()};
}

Verdict measure(Model& model, const BatchSource& data, Verdict::Source source, const Progress& progress) {
  Measurement measurement(model);
  for (int64_t index = 0; const std::optional<Batch> batch = data(); ++index) {
    if (progress) progress("measuring", index, 0);
    try {
      for (const Batch& sample : model.split(*batch)) measurement.add(sample);
    } catch (const Error& error) {
      fail("verdict: batch {}: {}", index, error.what());
    }
  }
  Verdict result = measurement.result();
  result.source = source;
  if (progress) progress("measuring", result.samples, result.samples);
  return result;
}

}  // namespace

Verdict verdict(Model& model, const BatchSource& data, const Progress& progress) {
  using Source = Verdict::Source;
  const auto preparation = model.preparation();
  if (!preparation || !preparation->converted)
    fail("verdict: the model is not converted. Call convert first.");
  const c10::NoGradGuard no_gradients;
  if (data) return measure(model, data, Source::data, progress);
  if (const auto kept = kept_samples(model); !kept.empty()) {
    const Source source = preparation->recipe.steps.empty()  ? Source::calibration
                          : preparation->held_out_was_fitted ? Source::fitted
                                                             : Source::held_out;
    return measure(model, batch_source(kept), source, progress);
  }
  const auto sampled = freshly_sampled_text(model, progress);
  return measure(model, batch_source(sampled), Source::sampled, progress);
}

}  // namespace wrapq
