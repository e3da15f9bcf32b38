#include "harness/checker/run_end.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "harness/history/matching.h"

namespace misstep::checker {
namespace {

using history::Collective;
using history::End;
using history::Ending;
using history::Stance;

Stance next_stance(history::Stream& stream, int rank) {
  auto event = stream.next_collective_or_end();
  if (!event) {
    throw InputError(stream.place(), fmt::format("the history is cut off: rank {} has no \"end\" event", rank));
  }
  if (auto* end = std::get_if<End>(&*event)) return std::move(*end);
  return std::get<Collective>(std::move(*event));
}

void settle_outcome(RunEnd& run) {
  const auto first_to_end = [&](Ending ending) {
    for (int rank = 0; rank < std::ssize(run.stances); ++rank) {
      const auto* end = std::get_if<End>(&run.stances[rank]);
      if (end == nullptr || end->ending != ending) continue;
      run.rank = rank;
      run.reason = end->reason;
      return true;
    }
    return false;
  };
  const auto has_ended = [](const Stance& stance) { return std::holds_alternative<End>(stance); };
  if (first_to_end(Ending::error)) return;
  if (history::wait_only_for_ended(run.stances)) {
    // A peer that is gone for one of these causes is why the others wait. That wait is an echo.
    if (first_to_end(Ending::out_of_memory))
      run.outcome = Outcome::out_of_memory;
    else if (first_to_end(Ending::crashed))
      run.outcome = Outcome::crashed;
    else if (first_to_end(Ending::timeout) || first_to_end(Ending::blocked))
      run.outcome = Outcome::timeout;
    else if (std::ranges::all_of(run.stances, has_ended))
      run.outcome = first_to_end(Ending::stopped) ? Outcome::stopped : Outcome::completed;
  }
  run.cut = std::ranges::any_of(run.stances, [](const Stance& stance) {
    return std::holds_alternative<End>(stance) && std::get<End>(stance).cut.value_or(false);
  });
  // Whoever waits for a rank that the probe has ended is in no deadlock of the program's making.
  if (!run.outcome && run.cut) run.outcome = Outcome::completed;
  if (run.outcome) return;
  run.outcome = Outcome::deadlock;
  run.reason = describe(run.stances);
}

std::optional<std::int64_t> first_window_of(const history::History& launch) {
  history::Stream stream = launch.stream(0);
  while (const auto event = stream.next()) {
    if (const auto* start = std::get_if<history::Start>(&*event)) return start->window.value_or(0);
  }
  return std::nullopt;
}

RunEnd end_of_launch(const history::History& history, int ranks) {
  std::vector<history::Stream> streams;
  streams.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) streams.push_back(history.stream(rank));

  RunEnd run{.passed = std::vector<std::int64_t>(ranks)};
  std::vector<std::optional<Stance>> stances;
  stances.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) stances.emplace_back(next_stance(streams[rank], rank));
  history::Matcher matcher;
  for (std::vector<int> passing; !(passing = matcher.advance(stances)).empty();) {
    for (const int rank : passing) {
      stances[rank] = next_stance(streams[rank], rank);
      ++run.passed[rank];
    }
  }
  run.matched_collectives = matcher.matched();
  for (std::optional<Stance>& stance : stances) run.stances.push_back(*std::move(stance));
  // A rank that waits must still have an end, or its history may simply have been cut off there.
  for (int rank = 0; rank < ranks; ++rank) {
    for (Stance stance = run.stances[rank]; !std::holds_alternative<End>(stance);)
      stance = next_stance(streams[rank], rank);
  }
  settle_outcome(run);
  run.first_window = first_window_of(history);
  return run;
}

}  // namespace

RunEnd find_run_end(const history::History& history, int ranks) {
  if (history.ranks() != ranks) {
    throw InputError({history.source()}, fmt::format("the scenario has {} rank(s) and the history has events of {}; it "
                                                     "may be cut off",
                                                     ranks, history.ranks()));
  }
  std::vector<RunEnd> ends;
  for (const history::History& launch : history.launches()) ends.push_back(end_of_launch(launch, ranks));
  RunEnd last = std::move(ends.back());
  ends.pop_back();
  last.killed = std::move(ends);
  return last;
}

std::string describe(const std::vector<Stance>& stances) {
  std::vector<std::string> parts;
  for (std::size_t rank = 0; rank < stances.size(); ++rank) {
    if (const auto* collective = std::get_if<Collective>(&stances[rank])) {
      parts.push_back(fmt::format("rank {} waits in {} ({}, {} x {})", rank, history::name_of_wait(*collective),
                                  collective->purpose, collective->count, collective->dtype));
    } else {
      const End& end = std::get<End>(stances[rank]);
      parts.push_back(fmt::format("rank {} has ended ({}{}{})", rank, name_of(end.ending),
                                  end.reason.empty() ? "" : ": ", end.reason));
    }
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace misstep::checker
