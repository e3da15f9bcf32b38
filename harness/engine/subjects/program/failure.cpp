#include "harness/engine/subjects/program/failure.h"

#include <fmt/format.h>

#include <algorithm>

namespace misstep::engine::program {
namespace {

constexpr const char* kMayBeOurDenial =
    "; misstep denies writes that bypass its file shadow, as a static program's do, unless MISSTEP_UNGUARDED names "
    "their "
    "folder";

std::optional<std::string> missing_module(const std::string& output) {
  constexpr std::string_view kWords = "No module named '";
  const std::size_t found = output.rfind(kWords);
  if (found == std::string::npos) return std::nullopt;
  const std::size_t name = found + kWords.size();
  return output.substr(name, output.find_first_of("'.", name) - name);
}

}  // namespace

std::optional<Failure> failure_of(const Execution& clean, const Command& command) {
  const checker::Survey& survey = clean.survey;
  const std::string output = clean.output();
  if (const auto reason = clean.mark("gave-up")) return Failure{Status::inconclusive, *reason};
  if (output.starts_with("cannot start ")) return Failure{Status::error, output, "", command.whole()[0]};

  const checker::Survey::Rank* failed = clean.failed_rank() ? &survey.ranks[*clean.failed_rank()] : nullptr;
  const std::int64_t batches = failed != nullptr ? failed->batches : survey.batches();
  const bool met_a_nan = survey.ended_in_trouble(batches);
  if ((failed != nullptr || (clean.bad_exit && clean.end.outcome != Outcome::deadlock)) && !met_a_nan) {
    const auto missing = missing_module(output);
    const std::string how = failed != nullptr ? failed->end.reason : "it " + describe_exit(*clean.bad_exit);
    if (missing == "torch")
      return Failure{Status::error, fmt::format("PyTorch is not installed for {}", command.whole()[0]), output,
                     missing};
    return Failure{Status::error,
                   fmt::format("the script fails by itself, with no fault injected, {}: {}{}",
                               batches == 0 ? "before its first batch" : fmt::format("in batch {}", batches - 1), how,
                               output.find("ermission denied") != std::string::npos ? kMayBeOurDenial : ""),
                   output, missing};
  }

  if (clean.end.outcome == Outcome::timeout && survey.stepped)
    return Failure{Status::inconclusive, "the clean run timed out: " + clean.end.reason, output};
  if (survey.stepped || met_a_nan || (clean.end.outcome == Outcome::deadlock && batches > 0)) return std::nullopt;
  const std::string what =
      command.ignores_environment ? "Python's -I, -E and -S keep the probe out, so no training was seen"
      : batches == 0              ? "the script never trains: it ran no backward pass from a loss"
                     : fmt::format("the script never trains: it ran {} batches, and no optimizer step", batches);
  if (clean.end.outcome != Outcome::timeout) return Failure{Status::error, what, output};
  return Failure{Status::inconclusive, fmt::format("{} before the timeout ({})", what, clean.end.reason), output};
}

}  // namespace misstep::engine::program
