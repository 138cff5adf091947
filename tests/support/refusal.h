#pragma once

#include <gmock/gmock.h>

#include "wrapq/core/error.h"

/// Expects `statement` to throw a `wrapq::Error` whose message holds `text`.
#define EXPECT_REFUSED(statement, text) \
  EXPECT_THAT([&] { statement; }, testing::ThrowsMessage<wrapq::Error>(testing::HasSubstr(text)))
