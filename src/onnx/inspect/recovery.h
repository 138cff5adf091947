#pragma once

#include "onnx/inspect/survey.h"

namespace wrapq::exporting {

/// By the name of each site of the file's float model: the rounding that the file has there, or null.
using WantedRoundings = std::map<std::string, const Rounding*>;

WantedRoundings wanted_roundings(const Survey& survey);

/// The recipe that places those, and where it does not.
RecoveredRecipe recipe_for(const Survey& survey, const WantedRoundings& wanted);

}  // namespace wrapq::exporting
