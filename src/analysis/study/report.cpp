// A study as Markdown and as JSON.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "analysis/study/tables.h"

namespace wrapq {
namespace {

using Json = nlohmann::ordered_json;

/// A name from a model must not become a link, a tag or another cell.
std::string as_text(const std::string& text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto is_word = [&](size_t at) {
      return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
    };
    const bool is_inner_underscore = text[i] == '_' && is_word(i - 1) && is_word(i + 1);
    if (std::string_view("\\`*_[]<>|&~$@#").contains(text[i]) && !is_inner_underscore) result += '\\';
    result += static_cast<unsigned char>(text[i]) < ' ' ? ' ' : text[i];
  }
  return result;
}

std::string markdown_table(const Table& table) {
  if (table.rows.empty()) return "";
  const auto line = [](const std::vector<std::string>& cells) {
    std::string text = "|";
    for (const std::string& cell : cells) text += " " + as_text(cell) + " |";
    return text + "\n";
  };
  std::string text =
      fmt::format("\n## {}\n\n{}{}", table.title, line(table.head), line({table.head.size(), "---"}));
  for (const auto& row : table.rows) text += line(row);
  return text;
}

Json trial_json(const Trial& trial) {
  Json scores = Json::array();
  for (const Score& score : trial.scores) {
    scores.push_back({{"metric", score.metric},
                      {"value", score.value},
                      {"low", score.low},
                      {"high", score.high},
                      {"loss", score.loss},
                      {"margin", score.margin}});
  }
  return {{"name", trial.name},
          {"sqnr_db", trial.sqnr_db},
          {"scores", scores},
          {"samples", trial.samples},
          {"bytes", trial.bytes},
          {"is_neutral", trial.is_neutral},
          {"time_share", trial.time_share},
          {"milliseconds", trial.milliseconds},
          {"quantizers", trial.quantizers}};
}

}  // namespace

std::string Study::to_markdown() const {
  std::string text = fmt::format("# {}: {}\n\n{}\n\n", as_text(recipe.preset), verdict, as_text(reason));
  for (const std::string& remark : remarks_on(*this)) text += "- " + as_text(remark) + "\n";
  for (const Table& table :
       {overall_table(*this), parts_table(*this), worst_tensors_table(*this), time_table(*this)})
    text += markdown_table(table);
  return text;
}

std::string Study::to_json() const {
  Json json{{"verdict", verdict},
            {"reason", reason},
            {"not_measured", not_measured},
            {"max_loss", max_loss},
            {"recipe", Json::parse(recipe.to_json())},
            {"float32", trial_json(float32)},
            {"float16", trial_json(float16)},
            {"everything", trial_json(everything)},
            {"neutral", neutral ? trial_json(*neutral) : Json()},
            {"most_speedup", most_speedup},
            {"comparison", Json::parse(comparison.to_json())}};
  for (const char* list : {"parts", "tensors", "probes", "curve", "time_by_op"}) json[list] = Json::array();
  for (const Trial& part : parts) json["parts"].push_back(trial_json(part));
  for (const TensorRecord& tensor : tensors) {
    json["tensors"].push_back({{"name", tensor.name},
                               {"part", tensor.part},
                               {"format", tensor.format},
                               {"sqnr_db", tensor.sqnr_db},
                               {"low", tensor.low},
                               {"high", tensor.high},
                               {"histogram", tensor.histogram}});
  }
  for (const Probe& probe : probes)
    json["probes"].push_back({{"input", probe.input}, {"non_finite", probe.non_finite}});
  for (const CurvePoint& point : curve)
    json["curve"].push_back({{"part", point.part}, {"bytes", point.bytes}, {"loss", point.loss}});
  for (const auto& [op, share] : time_by_op)
    json["time_by_op"].push_back({{"op_type", op}, {"share", share}});
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace wrapq
