#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/wrappers/module_model.h"

namespace wrapq {

/// How much of a model its quantization has kept.
struct WRAPQ_API Verdict {
  enum class Grade : std::uint8_t { intact, degraded, damaged };
  /// What it was measured on.
  enum class Source : std::uint8_t {
    data,         ///< the caller's
    held_out,     ///< calibration samples that the steps did not fit
    fitted,       ///< calibration samples so few that the steps had to fit them
    calibration,  ///< the last calibration batches of a recipe without steps
    sampled,      ///< text that the float model wrote
  };
  /// What one quantizer alone does to the float model's tensor.
  struct TensorError {
    std::string name;
    std::string format;
    /// Of the median row: one massive token must not hide the loss of all others.
    double sqnr_db = 0;
  };
  /// On each sample's own next tokens.
  struct Perplexity {
    /// A fraction.
    double rise() const { return quantized / reference - 1; }

    double reference = 0;
    double quantized = 0;
    /// How much of the rise may be chance: two standard errors.
    double margin = 0;
  };
  /// For a text model with a head.
  struct Predictions {
    /// The mean KL divergence of the quantized next-token distribution from the float one, in nats.
    double kl = 0;
    /// The fraction of tokens after which both models find the same one most likely.
    double top1_agreement = 0;
    int64_t tokens = 0;
    /// Unset where the samples are embeddings or single tokens.
    std::optional<Perplexity> perplexity;
  };

  Grade grade() const;
  /// The grade in a sentence, with the measure and the threshold that decided it.
  std::string headline() const;
  std::string to_string() const;
  /// A figure that is not finite is null.
  std::string to_json() const;

  Source source = Source::data;
  /// Sequences for a text model, else batches.
  int64_t samples = 0;
  /// Of the worst output that is not a scalar.
  double sqnr_db = 0;
  double cosine = 0;
  /// How many output values are NaN, or infinite on one side only.
  int64_t non_finite = 0;
  std::optional<Predictions> predictions;
  /// Every rounded tensor, from the worst on.
  std::vector<TensorError> tensors;
  /// The first few of them.
  std::vector<TensorError> worst_tensors;
};

WRAPQ_API std::string grade_name(Verdict::Grade grade);
WRAPQ_API std::string source_name(Verdict::Source source);
WRAPQ_API std::ostream& operator<<(std::ostream& stream, const Verdict& verdict);

/// Measures a converted model against itself with every quantizer off, so nothing else may use it meanwhile.
/// Without `data` it takes the samples that calibration kept, or else text that the model writes.
WRAPQ_API Verdict verdict(Model& model, const BatchSource& data = {}, const Progress& progress = {});

template <ModuleHandle Handle>
Verdict verdict(const Handle& module) {
  auto model = as_model(module);
  return verdict(model);
}

template <ModuleHandle Handle, class Batches = std::vector<Batch>>
Verdict verdict(const Handle& module, const Batches& batches, const Progress& progress = {}) {
  auto model = as_model(module);
  return verdict(model, batch_source(batches), progress);
}

}  // namespace wrapq
