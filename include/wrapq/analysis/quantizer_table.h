#pragma once

#include <memory>
#include <string>
#include <vector>

#include "wrapq/core/quantizer.h"

namespace wrapq {

/// A row for each quantizer: its name, spec, state, scale and zero point, and how many others share it.
WRAPQ_API std::string quantizer_table(const std::vector<std::shared_ptr<Quantizer>>& quantizers);
WRAPQ_API std::string quantizer_table_html(const std::vector<std::shared_ptr<Quantizer>>& quantizers);

}  // namespace wrapq
