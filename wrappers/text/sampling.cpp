#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/searchsorted.h>
#include <c10/core/GradMode.h>

#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {
namespace {

/// Tokens dropped from the start of every other sample, since real windows begin anywhere in a text.
constexpr int64_t kLeadIn = 8;
/// Rows written at once, which bounds the KV cache.
constexpr int64_t kSampledRows = 64;
/// Samples that imitate others are short, since a token costs more the longer the cache is.
constexpr int64_t kImitationTokens = 128;
constexpr int64_t kTokensForEachPrompted = 8;

int64_t within_limit(int64_t length, const TextConfig& config) {
  return config.max_positions > 0 ? std::min(length, config.max_positions) : length;
}

Tensor draw_tokens(const Tensor& logits, at::Generator& random) {
  const Tensor cumulative = logits.to(at::kFloat).softmax(-1).cumsum(-1);
  if (cumulative.select(-1, -1).isnan().any().item<bool>()) {
    fail("the model gives NaN while it samples its own text. Check its weights, or load it in float32.");
  }
  const Tensor draws = at::rand({logits.size(0), 1}, random, at::kFloat).to(logits.device());
  return at::searchsorted(cumulative, draws).clamp_max(logits.size(-1) - 1);
}

Tensor first_tokens(const TextConfig& config, int64_t rows, at::Generator& random) {
  Tensor tokens = at::randint(config.vocab_size, {rows, 1}, random, at::kLong);
  const int64_t start = config.bos_token.value_or(config.eos_tokens.empty() ? -1 : config.eos_tokens.front());
  if (start >= 0 && start < config.vocab_size) tokens.slice(0, 0, rows, 2).fill_(start);
  return tokens;
}

}  // namespace

Tensor continue_text(QuantTextModelImpl& model, const Tensor& prompts, int64_t new_tokens, uint64_t seed,
                     const Progress& progress) {
  if (!model.lm_head) fail("a text model without a head cannot sample text. Give it calibration data.");
  if (prompts.dim() != 2 || prompts.numel() == 0) fail("prompts are ids of [samples, length], not empty.");
  const c10::NoGradGuard no_gradients;
  ModuleModel view({{"", model.shared_from_this()}}, {});
  auto watching = quantizers(view);
  std::erase_if(watching, [](const auto& quantizer) { return quantizer->frozen(); });
  const DisabledScope unobserved(watching);

  const std::vector<Tensor> shares = prompts.to(model.norm->weight().device()).split(kSampledRows);
  at::Generator random = at::detail::createCPUGenerator(seed);
  std::vector<Tensor> texts;
  int64_t done = 0;
  for (const Tensor& share : shares) {
    std::vector<Tensor> tokens{share};
    KvCache cache;
    for (int64_t step = 0; step < new_tokens; ++step) {
      const Tensor hidden = model.decode({.input_ids = tokens.back(), .cache = &cache}).last_hidden_state;
      tokens.push_back(draw_tokens(model.lm_head(hidden.select(1, -1)), random));
      if (progress) progress("sampling text", ++done, new_tokens * std::ssize(shares));
    }
    texts.push_back(at::cat(tokens, 1));
  }
  return at::cat(texts);
}

Tensor sample_text(QuantTextModelImpl& model, const SamplingOptions& options, const Progress& progress) {
  if (options.samples < 1 || options.length < 1) fail("sampling needs at least one sample of one token.");
  const int64_t length = within_limit(options.length, model.config());
  // Another seed than that of the draws, which would else repeat these numbers.
  at::Generator random = at::detail::createCPUGenerator(~options.seed);
  const Tensor starts = first_tokens(model.config(), options.samples, random);
  const Tensor text = continue_text(model, starts, length + kLeadIn - 1, options.seed, progress);
  std::vector<Tensor> samples;
  for (int64_t row = 0; row < options.samples; ++row) {
    samples.push_back(text.narrow(0, row, 1).narrow(1, row % 2 * kLeadIn, length));
  }
  return at::cat(samples);
}

std::vector<Batch> DecoderModel::sample_data(const Progress& progress) {
  if (!model_->lm_head) return {};
  const std::vector<Tensor> rows = sample_text(*model_, sampling, progress).split(1);
  return {rows.begin(), rows.end()};
}

std::vector<Batch> DecoderModel::sample_like(const std::vector<Batch>& samples, int64_t count,
                                             const Progress& progress) {
  std::vector<Tensor> texts;
  for (const Batch& sample : samples) {
    const Tensor ids = TextInputs::from_batch(sample).input_ids;
    if (ids.defined()) texts.push_back(ids.flatten().to(at::kCPU, at::kLong));
  }
  if (!model_->lm_head || texts.empty() || count < 1) return {};
  const Tensor text = at::cat(texts);
  const int64_t length = within_limit(kImitationTokens, model_->config());
  const int64_t prompt = std::clamp<int64_t>(length / kTokensForEachPrompted, 1, text.numel());
  const Tensor starts = at::linspace(0, static_cast<double>(text.numel() - prompt), count, at::kDouble);
  const Tensor prompts = text.unfold(0, prompt, 1).index_select(0, starts.to(at::kLong));
  // The given samples may be the model's own, drawn from `sampling.seed`.
  const Tensor written = continue_text(*model_, prompts, length - prompt, sampling.seed + 2, progress);
  const std::vector<Tensor> rows = written.split(1);
  return {rows.begin(), rows.end()};
}

}  // namespace wrapq
