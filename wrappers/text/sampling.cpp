#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/searchsorted.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "wrappers/text/calibrating.h"

namespace wrapq {
namespace {

/// Tokens dropped from the start of every other sample, since real windows begin anywhere in a text.
constexpr int64_t kLeadIn = 8;
/// Rows written at once, which bounds the KV cache.
constexpr int64_t kSampledRows = 32;
/// A continued sample is this many times as long as its prompt.
constexpr int64_t kLengthsInPrompt = 8;

Tensor first_tokens(const TextConfig& config, int64_t rows, at::Generator& random) {
  Tensor tokens = at::randint(config.vocab_size, {rows, 1}, random, at::kLong);
  const int64_t start = config.bos_token.value_or(config.eos_tokens.empty() ? -1 : config.eos_tokens.front());
  if (start >= 0 && start < config.vocab_size) tokens.slice(0, 0, rows, 2).fill_(start);
  return tokens;
}

int64_t allowed_length(const TextConfig& config, int64_t length) {
  return config.max_positions > 0 ? std::min(length, config.max_positions) : length;
}

/// `prompts`, [rows, tokens], with `steps` more tokens in each row.
Tensor write_on(QuantTextModelImpl& model, const Tensor& prompts, int64_t steps, at::Generator& random,
                const Progress& progress) {
  const c10::NoGradGuard no_gradients;
  ModuleModel view({{"", model.shared_from_this()}}, {});
  auto watching = quantizers(view);
  std::erase_if(watching, [](const auto& quantizer) { return quantizer->frozen(); });
  const DisabledScope unobserved(watching);

  const std::vector<Tensor> shares = prompts.to(model.norm->weight().device()).split(kSampledRows);
  std::vector<Tensor> texts;
  int64_t done = 0;
  for (const Tensor& share : shares) {
    std::vector<Tensor> tokens{share};
    KvCache cache;
    for (int64_t step = 0; step < steps; ++step) {
      const Tensor hidden = model.decode({.input_ids = tokens.back(), .cache = &cache}).last_hidden_state;
      tokens.push_back(draw_tokens(model.lm_head(hidden.select(1, -1)), random));
      if (progress) progress("sampling text", ++done, steps * std::ssize(shares));
    }
    texts.push_back(at::cat(tokens, 1));
  }
  return at::cat(texts);
}

/// `count` pieces of `texts`, evenly spread. If all texts start with one token, so does each piece.
Tensor prompts_from(const std::vector<Tensor>& texts, int64_t count, int64_t length) {
  const Tensor joined = at::cat(texts);
  const Tensor windows = joined.unfold(0, std::min(length, joined.numel()), 1);
  const Tensor starts = (at::arange(count, joined.options()) * windows.size(0)).div(count, "floor");
  Tensor prompts = windows.index_select(0, starts);
  if (std::ranges::all_of(texts, [&](const Tensor& text) { return text[0].equal(joined[0]); }))
    prompts.select(1, 0).fill_(joined[0]);
  return prompts;
}

}  // namespace

Tensor draw_tokens(const Tensor& logits, at::Generator& random) {
  const Tensor cumulative = logits.to(at::kFloat).softmax(-1).cumsum(-1);
  if (cumulative.select(-1, -1).isnan().any().item<bool>()) {
    fail("the model gives NaN while it samples its own text. Check its weights, or load it in float32.");
  }
  const Tensor draws = at::rand({logits.size(0), 1}, random, at::kFloat).to(logits.device());
  return at::searchsorted(cumulative, draws).clamp_max(logits.size(-1) - 1);
}

Tensor sample_text(QuantTextModelImpl& model, const SamplingOptions& options, const Progress& progress) {
  if (!model.lm_head) fail("a text model without a head cannot sample text. Give it calibration data.");
  if (options.samples < 1 || options.length < 1) fail("sampling needs at least one sample of one token.");
  const int64_t length = allowed_length(model.config(), options.length);
  at::Generator random = at::detail::createCPUGenerator(options.seed);
  const Tensor prompts = first_tokens(model.config(), options.samples, random);
  const Tensor text = write_on(model, prompts, length + kLeadIn - 1, random, progress);
  std::vector<Tensor> samples;
  for (int64_t row = 0; row < options.samples; ++row)
    samples.push_back(text.narrow(0, row, 1).narrow(1, row % 2 * kLeadIn, length));
  return at::cat(samples);
}

std::vector<Batch> DecoderModel::continuations(const std::vector<Batch>& samples, int64_t count,
                                               const Progress& progress) {
  std::vector<Tensor> texts;
  for (const Batch& sample : samples) {
    const Tensor ids = TextInputs::from_batch(sample).input_ids;
    if (ids.defined()) texts.push_back(ids.flatten().to(at::kCPU, at::kLong));
  }
  if (!model_->lm_head || texts.empty()) return {};
  // Not `sampling`, which a resumed run knows nothing of.
  const SamplingOptions usual;
  const int64_t length = allowed_length(model_->config(), usual.length);
  const Tensor prompts = prompts_from(texts, count, std::max<int64_t>(length / kLengthsInPrompt, 1));
  at::Generator random = at::detail::createCPUGenerator(usual.seed);
  const auto rows = write_on(*model_, prompts, length - prompts.size(1), random, progress).split(1);
  return {rows.begin(), rows.end()};
}

}  // namespace wrapq
