#include "wrapq/wrappers/text/rope.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <cmath>
#include <numbers>

#include "core/devices.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// Llama 3.1: long waves are stretched, short ones kept, and those between blended.
Tensor llama3_frequencies(const Tensor& plain, const RopeConfig& config) {
  const Tensor turns = (plain.reciprocal() * kTurn).reciprocal() * config.original_length;
  const double band = config.high_frequency_factor - config.low_frequency_factor;
  const Tensor kept = ((turns - config.low_frequency_factor) / band).nan_to_num().clamp(0, 1);
  return (1 - kept) * plain / config.factor + kept * plain;
}

/// YaRN (Peng et al., 2023): the same idea, with a ramp over the frequencies' indices.
Tensor yarn_frequencies(const Tensor& plain, const RopeConfig& config) {
  const auto width = static_cast<double>(2 * plain.numel());
  const auto index_making = [&](double turns) {
    return width * std::log(static_cast<double>(config.original_length) / (turns * kTurn)) /
           (2 * std::log(config.theta));
  };
  double first = index_making(config.beta_fast);
  double last = index_making(config.beta_slow);
  first = std::max(config.truncate ? std::floor(first) : first, 0.0);
  last = std::min(config.truncate ? std::ceil(last) : last, width - 1);
  const Tensor stretched =
      ((at::arange(plain.numel(), at::kFloat) - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);
  return plain / config.factor * stretched + plain * (1 - stretched);
}

Tensor rope_frequencies(const RopeConfig& config, int64_t head_dim) {
  // In float32, as transformers does: at long lengths the last bit of a frequency shows.
  Tensor plain = at::pow(config.theta, at::arange(0, head_dim, 2, at::kFloat) / head_dim).reciprocal();
  switch (config.kind) {
    case RopeConfig::Kind::linear:
      return plain / config.factor;
    case RopeConfig::Kind::llama3:
      return llama3_frequencies(plain, config);
    case RopeConfig::Kind::yarn:
      return yarn_frequencies(plain, config);
    case RopeConfig::Kind::plain:
      break;
  }
  return plain;
}

Tensor interleaved_rows(const std::vector<int64_t>& sections, const Tensor& frequencies) {
  Tensor rows = frequencies.new_zeros(frequencies.sizes(), at::kLong);
  for (const int64_t row : {1, 2}) rows.slice(0, row, 3 * sections.at(row), 3).fill_(row);
  return rows;
}

}  // namespace

QuantRotaryEmbeddingImpl::QuantRotaryEmbeddingImpl(const RopeConfig& config, int64_t head_dim)
    : Wrapper("QuantRotaryEmbedding"), amplitude_(config.attention_factor) {
  const Tensor frequencies = rope_frequencies(config, head_dim);
  frequencies_ = frequencies.repeat(2);
  if (!config.sections.empty()) rows_ = interleaved_rows(config.sections, frequencies).repeat(2);
  register_site("cos_quantizer", cos_);
  register_site("sin_quantizer", sin_);
}

RopeTables QuantRotaryEmbeddingImpl::compute(const Tensor& positions) const {
  Tensor spread;
  if (positions.dim() == 2) {
    spread = positions.unsqueeze(-1);
  } else if (positions.dim() == 3 && rows_.defined()) {
    // Of four rows, the first is the position in the text, which RoPE does not use.
    const Tensor grid = positions.size(0) == 4 ? positions.slice(0, 1) : positions.expand({3, -1, -1});
    spread = grid.index_select(0, moved_to(rows_, grid.device())).permute({1, 2, 0}).contiguous();
  } else {
    fail("position_ids must be [batch, length]{}, and these have {} axes.",
         rows_.defined() ? " or [3 or 4, batch, length]" : "", positions.dim());
  }
  const Tensor angles = spread.to(at::kFloat) * moved_to(frequencies_, positions.device());
  if (amplitude_ == 1) return {angles.cos(), angles.sin()};
  return {angles.cos() * amplitude_, angles.sin() * amplitude_};
}

RopeTables QuantRotaryEmbeddingImpl::forward(const Tensor& like, const Tensor& positions) {
  const RopeTables tables = compute(positions);
  return quantize({tables.cos.to(like.scalar_type()), tables.sin.to(like.scalar_type())});
}

RopeTables QuantRotaryEmbeddingImpl::slice(const Tensor& hidden, int64_t first) {
  const int64_t end = first + hidden.size(1);
  RopeTables tables;
  {
    const std::lock_guard lock(growing_);
    if (!grown_.cos.defined() || grown_.cos.size(1) < end || grown_.cos.device() != hidden.device()) {
      const c10::InferenceMode ordinary_tensors(false);
      const auto length = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(end)));
      grown_ = compute(at::arange(length, hidden.options().dtype(at::kLong)).unsqueeze(0));
    }
    tables = grown_;
  }
  const auto cut = [&](const Tensor& table) { return table.slice(1, first, end).to(hidden.scalar_type()); };
  return quantize({cut(tables.cos), cut(tables.sin)});
}

RopeTables QuantRotaryEmbeddingImpl::quantize(const RopeTables& tables) {
  // Longer inputs than calibration's reach every angle.
  for (const Site* site : {&cos_, &sin_}) {
    if (site->observes())
      site->quantizer->cover(at::arange(-1, 2, tables.cos.options().dtype(at::kFloat)) * amplitude_);
  }
  return {cos_(tables.cos), sin_(tables.sin)};
}

}  // namespace wrapq
