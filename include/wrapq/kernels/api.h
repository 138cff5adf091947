#pragma once

#define WRAPQ_API __attribute__((visibility("default")))
