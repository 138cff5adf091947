#pragma once

#include "wrapq/analysis/study.h"

namespace wrapq {

using Quantizers = std::vector<std::shared_ptr<Quantizer>>;

struct Part {
  std::string name;
  std::string pattern;
  Quantizers quantizers;
};

/// The quantizers that each pattern covers.
std::vector<Part> parts_matching(Model& model, const PartPatterns& patterns);
/// The model's modules, cut until none holds over `largest_share` of the layers, or there would be more
/// than `most` of them.
std::vector<Part> own_parts(Model& model, double largest_share, size_t most);
/// As the options say.
std::vector<Part> parts_for(Model& model, const StudyOptions& options);

/// The bytes of all layers' weights and scales, if only `rounded` are rounded.
int64_t weight_bytes(Model& model, const Quantizers& rounded);

}  // namespace wrapq
