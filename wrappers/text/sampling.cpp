#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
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
constexpr int64_t kSampledRows = 32;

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

Tensor sample_text(QuantTextModelImpl& model, const SamplingOptions& options, const Progress& progress) {
  if (!model.lm_head) fail("a text model without a head cannot sample text. Give it calibration data.");
  if (options.samples < 1 || options.length < 1) fail("sampling needs at least one sample of one token.");
  const c10::NoGradGuard no_gradients;
  ModuleModel view({{"", model.shared_from_this()}}, {});
  auto watching = quantizers(view);
  std::erase_if(watching, [](const auto& quantizer) { return quantizer->frozen(); });
  const DisabledScope unobserved(watching);

  const int64_t limit = model.config().max_positions;
  const int64_t length = limit > 0 ? std::min(options.length, limit) : options.length;
  const int64_t steps = length + kLeadIn - 1;
  const int64_t total = steps * ((options.samples + kSampledRows - 1) / kSampledRows);
  at::Generator random = at::detail::createCPUGenerator(options.seed);
  std::vector<Tensor> samples;
  int64_t done = 0;
  for (int64_t first = 0; first < options.samples; first += kSampledRows) {
    const int64_t rows = std::min(kSampledRows, options.samples - first);
    std::vector<Tensor> tokens{first_tokens(model.config(), rows, random).to(model.norm->weight().device())};
    KvCache cache;
    for (int64_t step = 0; step < steps; ++step) {
      tokens.push_back(draw_tokens(model.forward(tokens.back(), {}, {}, &cache).squeeze(1), random));
      if (progress) progress("sampling text", ++done, total);
    }
    const Tensor text = at::cat(tokens, 1);
    for (int64_t row = 0; row < rows; ++row)
      samples.push_back(text.narrow(0, row, 1).narrow(1, row % 2 * kLeadIn, length));
  }
  return at::cat(samples);
}

}  // namespace wrapq
