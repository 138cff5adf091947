#include "wrapq/analysis/step_summary.h"

#include <algorithm>
#include <map>

#include "core/stages.h"

namespace wrapq {
namespace {

constexpr size_t kMostPlacesNamed = 12;

/// Whether the note is on an exception that someone who ships the model must know of.
bool is_worth_naming(const StepNote& note) {
  return note.applied ? note.step == "promote" : note.detail.find("rounded plainly") != std::string::npos;
}

std::string named_places(const std::vector<StepNote>& notes) {
  std::map<std::string, std::vector<std::string>> places_by_detail;
  for (const StepNote& note : notes) {
    if (is_worth_naming(note)) places_by_detail[note.detail].push_back(note.place);
  }
  std::string text;
  for (const auto& [detail, places] : places_by_detail) {
    text += fmt::format("\n    {}:", detail);
    for (size_t i = 0; i < std::min(places.size(), kMostPlacesNamed); ++i) text += "\n      " + places[i];
    if (places.size() > kMostPlacesNamed)
      text += fmt::format("\n      and {} more", places.size() - kMostPlacesNamed);
  }
  return text;
}

std::string step_outcome(const std::vector<StepNote>& notes) {
  const StepNote& first = notes.front();
  if (first.step == kUnreachedNote) return fmt::format("could not run at {}", notes.size());
  if (notes.size() == 1 && first.place == "model") {
    return fmt::format("{}{}{}", first.applied ? "applied" : "declined", first.detail.empty() ? "" : ": ",
                       first.detail);
  }
  const auto applied = std::ranges::count_if(notes, &StepNote::applied);
  return fmt::format("applied at {}, declined at {}", applied, std::ssize(notes) - applied);
}

}  // namespace

std::string summarize_steps(const std::vector<StepNote>& notes) {
  if (notes.empty()) return "No step has left a note.";
  std::vector<std::string> order;
  std::map<std::string, std::vector<StepNote>> by_step;
  size_t width = 0;
  for (const StepNote& note : notes) {
    if (!by_step.contains(note.step)) order.push_back(note.step);
    by_step[note.step].push_back(note);
    width = std::max(width, note.step.size());
  }
  std::string text = "Steps:";
  for (const std::string& step : order) {
    text += fmt::format("\n  {:<{}}  {}{}", step, width, step_outcome(by_step[step]),
                        named_places(by_step[step]));
  }
  return text;
}

}  // namespace wrapq
