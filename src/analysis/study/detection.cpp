#include "analysis/study/detection.h"

#include <ATen/TensorOperators.h>

#include <cmath>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

constexpr double kLeastScore = 0.5;
constexpr double kLeastOverlap = 0.5;

struct Heads {
  Tensor logits;
  Tensor boxes;
};

Heads heads_in(const Metric::Outputs& outputs) {
  Heads heads;
  for (const Tensor& output : outputs) {
    if (output.dim() == 3 && output.size(2) == 4 && !heads.boxes.defined()) heads.boxes = output;
  }
  for (const Tensor& output : outputs) {
    const bool fits = heads.boxes.defined() && !output.is_same(heads.boxes) && output.dim() == 3 &&
                      output.sizes().slice(0, 2) == heads.boxes.sizes().slice(0, 2);
    if (fits && !heads.logits.defined()) heads.logits = output;
  }
  return heads;
}

struct Detections {
  /// Centres and sizes, from the most confident on.
  Tensor boxes;
  Tensor classes;
};

/// DETR's last class is "nothing", and wins for most queries. Other detectors score each class alone.
bool has_class_for_nothing(const Tensor& logits) {
  return logits.argmax(-1).eq(logits.size(-1) - 1).to(at::kFloat).mean().item<double>() > 0.5;
}

Detections confident(const Heads& heads, int64_t image, bool with_nothing) {
  const Tensor logits = heads.logits[image].to(at::kCPU, at::kFloat);
  const auto [scores, classes] =
      (with_nothing ? logits.softmax(-1).slice(1, 0, -1) : logits.sigmoid()).max(1);
  const Tensor kept =
      scores.argsort(0, /*descending=*/true).slice(0, 0, scores.gt(kLeastScore).sum().item<int64_t>());
  return {heads.boxes[image].to(at::kCPU, at::kFloat).index_select(0, kept), classes.index_select(0, kept)};
}

/// Intersection over union, of one box with each of the others.
Tensor overlaps(const Tensor& box, const Tensor& others) {
  const auto centre = [](const Tensor& boxes) { return boxes.slice(-1, 0, 2); };
  const auto half = [](const Tensor& boxes) { return boxes.slice(-1, 2) / 2; };
  const Tensor ends = (centre(box) + half(box)).minimum(centre(others) + half(others));
  const Tensor starts = (centre(box) - half(box)).maximum(centre(others) - half(others));
  const Tensor shared = (ends - starts).clamp_min(0).prod(1);
  return shared / (box.slice(0, 2).prod() + others.slice(1, 2).prod(1) - shared);
}

}  // namespace

bool has_detections(const Metric::Outputs& outputs) { return heads_in(outputs).logits.defined(); }

double share_of_boxes_found(const Metric::Outputs& sought, const Metric::Outputs& offered) {
  if (!has_detections(sought))
    fail("precision and recall need outputs of [batch, queries, classes] and [batch, queries, 4].");
  const Heads wanted = heads_in(sought);
  const Heads given = heads_in(offered);
  const bool with_nothing = wanted.logits.size(2) > 1 &&
                            (has_class_for_nothing(wanted.logits) || has_class_for_nothing(given.logits));
  int64_t total = 0;
  int64_t found = 0;
  for (int64_t image = 0; image < wanted.logits.size(0); ++image) {
    const Detections targets = confident(wanted, image, with_nothing);
    Detections choices = confident(given, image, with_nothing);
    total += targets.classes.numel();
    for (int64_t i = 0; i < targets.classes.numel() && choices.classes.numel() > 0; ++i) {
      const auto [overlap, best] =
          (overlaps(targets.boxes[i], choices.boxes).nan_to_num(0) * choices.classes.eq(targets.classes[i]))
              .max(0);
      if (overlap.item<double>() < kLeastOverlap) continue;
      // Each box answers for one only.
      choices.classes[best.item<int64_t>()] = -1;
      ++found;
    }
  }
  return total == 0 ? NAN : static_cast<double>(found) / static_cast<double>(total);
}

}  // namespace wrapq
