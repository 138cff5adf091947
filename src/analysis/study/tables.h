#pragma once

#include "wrapq/analysis/study.h"

namespace wrapq {

/// What the Markdown and the page both show, as plain text.
struct Table {
  std::string title;
  std::vector<std::string> head;
  std::vector<std::vector<std::string>> rows;
};

Table overall_table(const Study& study);
Table parts_table(const Study& study);
Table worst_tensors_table(const Study& study);
/// Without rows if there was no profile.
Table time_table(const Study& study);
/// The checks for NaN, the most that can be gained, and what was not measured.
std::vector<std::string> remarks_on(const Study& study);

std::string figure_text(double value);

}  // namespace wrapq
