#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "wrapq/kernels/api.h"

namespace wrapq {

/// Bad input or misuse. The message names the place, the rule, the value and the way out.
class WRAPQ_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// The few candidates most like `name`, quoted and separated by commas, for an error message.
WRAPQ_API std::string nearest_names(std::string_view name, const std::vector<std::string>& candidates);

}  // namespace wrapq
