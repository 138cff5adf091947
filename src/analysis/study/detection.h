#pragma once

#include "wrapq/analysis/metrics.h"

namespace wrapq {

/// Whether the outputs hold a detector's logits, [batch, queries, classes], and boxes, [batch, queries, 4].
bool has_detections(const Metric::Outputs& outputs);

/// The share of the confident boxes in `sought` that `offered` has too. NaN if there are none.
double share_of_boxes_found(const Metric::Outputs& sought, const Metric::Outputs& offered);

}  // namespace wrapq
