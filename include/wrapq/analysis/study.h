#pragma once

#include <cmath>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/analysis/compare.h"
#include "wrapq/analysis/metrics.h"
#include "wrapq/onnx/runtime.h"

namespace wrapq {

/// A model that can be quantized again and again.
struct Subject {
  struct Candidate {
    /// Converted.
    std::shared_ptr<Model> model;
    /// What it is measured on: never its calibration data.
    std::vector<Batch> data;
    /// Writes it as ONNX. Empty: `export_onnx` does, with the first batch as its example.
    std::function<void(const std::filesystem::path&)> write;
  };

  std::function<Candidate(const Recipe&)> quantize;
  /// Where files are timed. Without one there is no verdict on speed.
  std::shared_ptr<Runtime> runtime;
};

/// `make` gives a new float model each time.
WRAPQ_API Subject subject_of(std::function<std::shared_ptr<Model>()> make, std::vector<Batch> calibration,
                             std::vector<Batch> data, std::shared_ptr<Runtime> runtime = {});

/// A name, and the pattern of the quantizers that it stands for.
using PartPatterns = std::vector<std::pair<std::string, std::string>>;

struct StudyOptions {
  /// Empty: the model's own modules, cut until none holds over a quarter of the layers.
  PartPatterns parts;
  /// Makes each quantizer a part.
  bool single_quantizers = false;
  /// The first decides. Empty: those that suit the model's outputs.
  std::vector<Metric> metrics;
  /// Of the first metric's score. Unset: its own tolerance.
  std::optional<double> max_loss;
  /// What quantizing must gain to be worth shipping: this speed-up, or at most this share of the size.
  double least_speedup = 1.1;
  double max_size = 0;
  Progress progress;
};

/// A metric's figure, with its 95% interval.
struct Score {
  std::string metric;
  double value = 0;
  double low = 0;
  double high = 0;
  /// How much worse than float the mean score is, and half the width of that interval.
  double loss = 0;
  double margin = 0;
};

/// The model with some of its quantizers on.
struct Trial {
  /// The figure of the metric that decides.
  double metric() const { return scores.front().value; }

  std::string name;
  std::vector<std::string> quantizers;
  double sqnr_db = 0;
  std::vector<Score> scores;
  int64_t samples = 0;
  /// Of all layers' weights and their scales.
  int64_t bytes = 0;
  /// For a part: whether it is among those that together lose no quality, and its share of the float time.
  bool is_neutral = false;
  double time_share = NAN;
  /// NaN unless it was timed.
  double milliseconds = NAN;
};

struct WRAPQ_API Study {
  struct TensorRecord {
    std::string name;
    std::string part;
    std::string format;
    /// What rounding does to its typical row.
    double sqnr_db = 0;
    double low = 0;
    double high = 0;
    /// Counts in bins of one width from `low` to `high`.
    std::vector<int64_t> histogram;
  };
  struct Probe {
    std::string input;
    /// Outputs that are NaN or infinite where the float model's are not.
    int64_t non_finite = 0;
  };
  struct CurvePoint {
    /// Added to all those before it.
    std::string part;
    int64_t bytes = 0;
    /// The sum of the parts' own losses.
    double loss = 0;
  };

  std::string to_markdown() const;
  std::string to_json() const;
  /// One page that loads nothing else.
  std::string to_html() const;

  /// "ship", "ship parts", "do not ship", or "undecided" where the data is too little to tell.
  std::string verdict;
  std::string reason;
  std::vector<std::string> not_measured;
  double max_loss = 0;
  /// The given recipe, or under "ship parts" the one that quantizes only the neutral parts.
  Recipe recipe;

  Trial float32;
  Trial float16;
  Trial everything;
  /// Unset if no part is neutral, or all are.
  std::optional<Trial> neutral;
  /// Each quantized alone, in the model's order.
  std::vector<Trial> parts;
  /// In the model's order.
  std::vector<TensorRecord> tensors;
  std::vector<Probe> probes;
  std::vector<CurvePoint> curve;
  /// Of everything, on the first sample.
  Comparison comparison;
  /// Shares of the float model's time, from the largest on.
  std::vector<std::pair<std::string, double>> time_by_op;
  /// If the quantized layers took no time at all.
  double most_speedup = NAN;
};

/// Finds out whether a recipe is worth shipping, and on which parts of the model.
WRAPQ_API Study study(const Subject& subject, const Recipe& recipe, const StudyOptions& options = {});

/// Each part of a converted model quantized alone, from the worst on. All are tried on a little of the data,
/// and only the `worst` on all of it; 0 stands for all parts.
WRAPQ_API std::vector<Trial> sensitivity(Model& model, const std::vector<Batch>& data,
                                         const StudyOptions& options = {}, int64_t worst = 5);

struct SearchOptions {
  /// One of the two: the most loss of the metric's score, or the most bytes of weights.
  std::optional<double> max_loss;
  std::optional<int64_t> max_bytes;
  /// Empty: the decoder's or the model's smallest modules, up to 64 of them.
  PartPatterns parts;
  std::optional<Metric> metric;
  Progress progress;
};

struct WRAPQ_API SearchResult {
  std::string to_string() const;

  Recipe recipe;
  /// On the half of the data that chose nothing.
  Trial checked;
  bool meets_goal = false;
  /// The parts that got more than the given recipe, each with its level, such as "half groups" or "int8".
  std::vector<std::pair<std::string, std::string>> raised;
};

/// Finds the cheapest mix of the recipe's precision, smaller groups, int8 and float that meets the goal.
WRAPQ_API SearchResult search(const Subject& subject, const Recipe& recipe, const SearchOptions& options);

}  // namespace wrapq
