#include "harness/engine/subjects/program/failure.h"

#include <fmt/format.h>

#include <algorithm>

namespace misstep::engine::program {
namespace {

std::optional<std::string> missing_module(const std::string& output) {
  constexpr std::string_view kWords = "No module named '";
  const std::size_t found = output.rfind(kWords);
  if (found == std::string::npos) return std::nullopt;
  const std::size_t name = found + kWords.size();
  return output.substr(name, output.find_first_of("'.", name) - name);
}

}  // namespace

std::optional<Failure> failure_of(const Execution& clean, const Command& command) {
  using history::Ending;
  const checker::script::Trace& trace = clean.study->trace;
  const std::string output = clean.output();
  if (const auto reason = clean.mark("gave-up")) return Failure{Status::inconclusive, *reason};
  if (output.starts_with("cannot start ")) return Failure{Status::error, output, "", command.whole()[0]};

  const auto failed = std::ranges::find_if(trace.ranks, [](const auto& rank) {
    return rank.end.ending == Ending::stopped || rank.end.ending == Ending::crashed ||
           rank.end.ending == Ending::out_of_memory;
  });
  const auto* course = clean.study->main();
  const std::int64_t batches = failed != trace.ranks.end() ? std::ssize(failed->batches) : trace.batches();
  const bool met_a_nan = course != nullptr && trace.troubled(batches - 2 * course->usual_size, batches);
  if ((failed != trace.ranks.end() || clean.bad_exit) && !met_a_nan &&
      (trace.end.outcome != Outcome::deadlock || failed != trace.ranks.end())) {
    const auto missing = missing_module(output);
    const std::string how = failed != trace.ranks.end() ? failed->end.reason : "it " + describe_exit(*clean.bad_exit);
    if (missing == "torch")
      return Failure{Status::error, fmt::format("PyTorch is not installed for {}", command.whole()[0]), output,
                     missing};
    return Failure{Status::error,
                   fmt::format("the script fails by itself, with no fault injected, {}: {}",
                               batches == 0 ? "before its first batch" : fmt::format("in batch {}", batches - 1), how),
                   output, missing};
  }

  const bool steps =
      course != nullptr && std::ranges::any_of(course->spans, [](const auto& span) { return span.update != nullptr; });
  if (steps || met_a_nan || (trace.end.outcome == Outcome::deadlock && batches > 0)) return std::nullopt;
  const std::string what =
      command.ignores_environment ? "Python's -I, -E and -S keep the probe out, so no training was seen"
      : batches == 0              ? "the script never trains: it ran no backward pass from a loss"
                     : fmt::format("the script never trains: it ran {} batches, and no optimizer step", batches);
  if (trace.end.outcome != Outcome::timeout) return Failure{Status::error, what, output};
  return Failure{Status::inconclusive, fmt::format("{} before the timeout ({})", what, trace.end.reason), output};
}

}  // namespace misstep::engine::program
