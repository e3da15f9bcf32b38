#include "harness/compare/operations.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

namespace misstep::compare {
namespace {

using Log = nlohmann::json;

std::optional<std::string> text_or_nothing(const Log& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<std::string>());
}

void add_calls(const Log& entry, Values& values) {
  const double calls = entry.at("calls");
  const double squares = entry.at("squares");
  const bool differs_from_other_ranks = values.calls > 0 && values.squares * calls != squares * values.calls;
  values.varies |= entry.at("varies").get<bool>() || differs_from_other_ranks;
  values.is_partial |= entry.at("is_partial").get<bool>();
  values.is_exact = entry.at("is_exact");
  values.is_gradient = entry.at("is_gradient");
  values.calls += calls;
  values.squares += squares;
  values.elements += entry.at("elements").get<double>();
  values.sum += entry.at("sum").get<double>();
  values.magnitudes += entry.at("magnitudes").get<double>();
  values.nonfinite += entry.at("nonfinite").get<double>();
  for (std::size_t i = 0; i < values.sketch.size(); ++i) values.sketch[i] += entry.at("sketch").at(i).get<double>();
}

class Merger {
 public:
  void add(const Log& log) {
    for (const Log& data : log.at("data")) merged_.data.push_back(data);
    merged_.was_compiled |= log.at("was_compiled").get<bool>();
    logs_.push_back(&log.at("operations"));
    places_.emplace_back(logs_.back()->size());
  }

  Operations merge() && {
    for (const Stage stage : {Stage::forward, Stage::backward, Stage::gradient, Stage::clipped, Stage::step}) {
      // A pipeline's backward pass begins on its last rank.
      for (std::size_t i = 0; i < logs_.size(); ++i) take(stage == Stage::backward ? logs_.size() - 1 - i : i, stage);
    }
    for (std::size_t rank = 0; rank < logs_.size(); ++rank) {
      for (std::size_t i = 0; i < places_[rank].size(); ++i) {
        for (const std::size_t input : logs_[rank]->at(i).at("inputs"))
          merged_.all.at(places_[rank][i]).inputs.insert(places_[rank].at(input));
      }
    }
    return std::move(merged_);
  }

 private:
  void take(std::size_t rank, Stage stage) {
    for (std::size_t i = 0; i < places_[rank].size(); ++i) {
      const Log& entry = logs_[rank]->at(i);
      if (entry.at("stage").get<std::string>() != name_of(stage)) continue;
      Operation operation{stage, entry.at("name"), text_or_nothing(entry.at("module")),
                          text_or_nothing(entry.at("source"))};
      const Key key{stage, operation.name, operation.module, operation.source, entry.at("ordinal")};
      const auto [known, is_new] = known_.try_emplace(key, merged_.all.size());
      if (is_new) merged_.all.push_back(std::move(operation));
      add_calls(entry, merged_.all[places_[rank][i] = known->second].values);
    }
  }

  using Key = std::tuple<Stage, std::string, std::optional<std::string>, std::optional<std::string>, int>;

  Operations merged_;
  std::vector<const Log*> logs_;
  std::vector<std::vector<std::size_t>> places_;  ///< Of each rank's entries, among the merged ones.
  std::map<Key, std::size_t> known_;
};

}  // namespace

double Values::root_mean_square() const { return elements > 0 ? std::sqrt(squares / elements) : 0; }

std::optional<Operations> merge_operations(const std::vector<std::string>& logs) {
  try {
    std::vector<Log> parsed;
    parsed.reserve(logs.size());
    Merger merger;
    for (const std::string& log : logs) merger.add(parsed.emplace_back(Log::parse(log)));
    return logs.empty() ? std::nullopt : std::optional(std::move(merger).merge());
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace misstep::compare
