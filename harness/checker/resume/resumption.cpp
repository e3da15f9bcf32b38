#include "harness/checker/resume/resumption.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "harness/checker/windows/window_reader.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using Flaw = Resumption::Flaw;

/// What a launch that a restart ended had achieved.
struct Achieved {
  std::set<std::pair<std::int64_t, std::int64_t>> restarts;  ///< Each one's place in the plan, and its batch.
  std::optional<std::int64_t> saved;                         ///< The windows behind its last good checkpoint.
  std::int64_t batches_lost = 0;
};

Achieved achieved_by(const Scenario& scenario, const history::History& launch, const RunEnd& end,
                     std::int64_t resumed_at) {
  Achieved achieved;
  const std::int64_t first_window = end.first_window.value_or(0);
  WindowReader reader(launch, end, {.faults = scenario.faults.size()});
  while (const std::optional<Window> window = reader.next()) {
    const std::int64_t index = first_window + window->index;
    for (const RankWindow& rank : window->ranks) {
      for (const history::FaultFired& fault : rank.faults) {
        if (relaunches(fault.kind)) achieved.restarts.emplace(fault.index, fault.batch);
      }
      for (const Save& save : rank.saves) {
        if (save.checkpoint.saved && save.checkpoint.nonfinite == 0 && !save.is_of_best()) achieved.saved = index + 1;
      }
    }
    if (index < resumed_at) continue;
    achieved.batches_lost +=
        std::ranges::count_if(window->ranks[0].batches, [](const BatchRecord& batch) { return !batch.passes.empty(); });
  }
  return achieved;
}

bool is_relaunch(const history::Event& event) {
  const auto* fault = std::get_if<history::FaultFired>(&event);
  return fault != nullptr && relaunches(fault->kind);
}

/// The updates that came before the first restart or preemption, on any rank.
std::int64_t updates_before_relaunch(const history::History& launch) {
  std::int64_t fewest = INT64_MAX;
  for (int rank = 0; rank < launch.ranks(); ++rank) {
    history::Stream stream = launch.stream(rank);
    std::int64_t updates = 0;
    for (auto event = stream.next(); event && updates < fewest; event = stream.next()) {
      if (is_relaunch(*event)) fewest = updates;
      updates += std::holds_alternative<history::Gradient>(*event) ? 1 : 0;
    }
  }
  return fewest;
}

/// Whether the first launch did just what the reference did, for as long as it lived.
bool began_alike(const history::History& first, const history::History& reference) {
  // A rank whose data has ended gets no signal, and learns of a preemption from its peers.
  const std::int64_t most_updates = updates_before_relaunch(first);
  for (int rank = 0; rank < first.ranks(); ++rank) {
    history::Stream ours = first.stream(rank);
    history::Stream theirs = reference.stream(rank);
    theirs.next();
    std::int64_t updates = 0;
    for (auto a = ours.next(), b = theirs.next(); a && b; a = ours.next(), b = theirs.next()) {
      updates += std::holds_alternative<history::Gradient>(*a) ? 1 : 0;
      if (std::holds_alternative<history::End>(*a) || is_relaunch(*a) || updates > most_updates) break;
      if (history::encode(rank, *a) != history::encode(rank, *b)) return false;
    }
  }
  return true;
}

bool same_number(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

std::string digest_of(const std::optional<history::Summary>& summary) { return summary ? summary->digest : ""; }

bool same_optimizer(const history::State& a, const history::State& b) {
  return a.optimizer.digest == b.optimizer.digest && digest_of(a.first_moment) == digest_of(b.first_moment);
}

std::optional<Flaw> compare_states(const history::State& ours, const history::State& theirs, const Location& where,
                                   const std::string& when) {
  const auto flaw = [&](std::string_view cause, const std::string& what) {
    return Flaw{{cause}, where, fmt::format("{}, {}", when, what)};
  };
  if (!same_number(ours.scale, theirs.scale)) {
    return flaw("scale", fmt::format("the loss scale is {:g}, and in the unbroken run {:g}", ours.scale, theirs.scale));
  }
  if (ours.patience != theirs.patience) {
    return flaw("patience", fmt::format("the patience count is {}, and in the unbroken run {}",
                                        ours.patience.value_or(0), theirs.patience.value_or(0)));
  }
  if (ours.weights.digest != theirs.weights.digest) return flaw("weights", "the weights are not the unbroken run's");
  if (!same_optimizer(ours, theirs)) return flaw("optimizer", "the optimizer's state is not the unbroken run's");
  if (digest_of(ours.ema) != digest_of(theirs.ema)) return flaw("ema", "the EMA is not the unbroken run's");
  if (ours.buffers.digest != theirs.buffers.digest) return flaw("buffers", "the buffers are not the unbroken run's");
  return std::nullopt;
}

/// In the order in which one difference would bring about the next.
std::optional<Flaw> compare_windows(const Window& window, const Window& unbroken) {
  const auto noise = [](const BatchRecord& batch) {
    return !batch.passes.empty() && batch.passes[0].loss ? batch.passes[0].loss->noise : std::nullopt;
  };
  for (const RankWindow& rank : window.ranks) {
    const std::string when = fmt::format("on resuming at window {}", window.index);
    if (auto flaw = compare_states(rank.before, unbroken.ranks[rank.rank].before, window.at_start(rank), when)) {
      return flaw;
    }
  }
  for (const RankWindow& rank : window.ranks) {
    const RankWindow& other = unbroken.ranks[rank.rank];
    const auto [ours, theirs] = std::ranges::mismatch(rank.batches, other.batches, [](const auto& a, const auto& b) {
      return a.number() == b.number() && a.batch.data == b.batch.data;
    });
    if (ours != rank.batches.end() || theirs != other.batches.end()) {
      const BatchRecord& batch = ours != rank.batches.end() ? *ours : *theirs;
      return Flaw{{"data"},
                  window.at(rank, batch),
                  fmt::format("after the restart, batch {} is not the unbroken run's", batch.number())};
    }
    const auto noisy = std::ranges::mismatch(rank.batches, other.batches, {}, noise, noise).in1;
    if (noisy != rank.batches.end()) {
      return Flaw{{"randomness"},
                  window.at(rank, *noisy),
                  fmt::format("after the restart, batch {} drew other random numbers than in the unbroken run",
                              noisy->number())};
    }
  }
  for (const RankWindow& rank : window.ranks) {
    const RankWindow& other = unbroken.ranks[rank.rank];
    if (rank.end && other.end && other.applied && !same_number(rank.end->lr, other.end->lr)) {
      return Flaw{
          {"lr"},
          window.at(rank),
          fmt::format("after the restart, window {} used a learning rate of {:.6g}, and the unbroken run {:.6g}",
                      window.index, rank.end->lr, other.end->lr)};
    }
    const std::string when = fmt::format("after the restart, at the end of window {}", window.index);
    if (auto flaw = compare_states(rank.after(), other.after(), window.at(rank), when)) return flaw;
  }
  return std::nullopt;
}

/// One checkpoint cannot stand for ranks that hold different models, and ranks-agree has reported those.
bool ranks_have_parted(const Window& window) {
  const history::State& first = window.ranks[0].after();
  return std::ranges::any_of(window.ranks, [&](const RankWindow& rank) {
    return rank.after().weights.digest != first.weights.digest || !same_optimizer(rank.after(), first);
  });
}

void compare_runs(const Scenario& scenario, const history::History& history, const RunEnd& end,
                  const history::History& reference, const RunEnd& reference_end, Resumption& resumption) {
  WindowReader ours(history, end, {.faults = scenario.faults.size()});
  WindowReader theirs(reference, reference_end, {.faults = scenario.faults.size()});
  std::int64_t compared = 0;
  bool apart = false;
  bool excused = false;
  std::optional<Flaw> flaw;
  Location last;
  while (!flaw) {
    const std::optional<Window> window = ours.next();
    const std::optional<Window> unbroken = theirs.next();
    excused = excused || (window && window->resumed && apart);
    if (!window || !unbroken) {
      if (window || unbroken || end.outcome != reference_end.outcome) {
        flaw = {{"ending"},
                last,
                fmt::format("the restarted run ended ({}) {} the unbroken one ({})", name_of(*end.outcome),
                            window     ? "later than"
                            : unbroken ? "sooner than"
                                       : "otherwise than",
                            name_of(*reference_end.outcome))};
      }
      break;
    }
    flaw = compare_windows(*window, *unbroken);
    ++compared;
    apart = ranks_have_parted(*unbroken);
    last = window->at(window->ranks[0]);
  }
  resumption.parted = flaw.has_value();
  resumption.windows_compared = flaw && excused ? 0 : compared;
  if (flaw && !excused) resumption.flaws.push_back(std::move(*flaw));
}

}  // namespace

Resumption follow_restarts(const Scenario& scenario, const history::History& history, const RunEnd& end,
                           Result& result) {
  Resumption resumption;
  if (end.killed.empty()) return resumption;
  const std::vector<history::History> launches = history.launches();
  std::int64_t saved = 0;
  for (std::size_t i = 0; i < end.killed.size(); ++i) {
    const RunEnd& next = i + 1 < end.killed.size() ? end.killed[i + 1] : end;
    const Achieved achieved = achieved_by(scenario, launches[i], end.killed[i], next.first_window.value_or(INT64_MAX));
    if (achieved.restarts.empty()) {
      throw InputError({history.source()}, "the ranks are launched again, and no restart has fired before that");
    }
    for (const auto& [index, batch] : achieved.restarts) {
      if (std::exchange(result.faults[index].fired, scenario.trainer.ranks) > 0) continue;
      const Fault& fault = scenario.faults[index];
      result.restarts.push_back({batch, fault.during, next.first_window, achieved.batches_lost, fault.kind});
    }
    saved = achieved.saved.value_or(saved);
    const Location where{0, next.first_window, achieved.restarts.begin()->second};
    if (!next.first_window && next.outcome != Outcome::timeout) {
      resumption.flaws.push_back({{"unusable"}, where, "the run could not resume: " + next.reason});
    } else if (next.first_window.value_or(saved) < saved) {
      resumption.flaws.push_back(
          {{"lost"},
           where,
           fmt::format("the last good checkpoint was lost: it held {}, and the run resumed with {}",
                       counted(saved, "window"), *next.first_window)});
      saved = *next.first_window;
    }
  }
  if (end.outcome == Outcome::timeout) return resumption;

  const std::optional<history::History> reference = history.reference();
  const RunEnd reference_end = reference ? find_run_end(*reference, scenario.trainer.ranks) : RunEnd{};
  if (!reference_end.outcome || reference_end.outcome == Outcome::timeout) {
    resumption.doubt =
        reference ? "the unbroken run did not finish" : "the history has no unbroken run to compare with";
  } else if (!end.first_window) {
    resumption.parted = true;
  } else if (!began_alike(launches[0], *reference)) {
    resumption.nondeterministic = true;
  } else {
    compare_runs(scenario, history, end, *reference, reference_end, resumption);
  }
  return resumption;
}

void require_resumed(const history::History& history, const Window& window, const Result& result) {
  if (result.outcome == Outcome::timeout) return;
  for (const RankWindow& rank : window.ranks) {
    for (const history::FaultFired& fault : rank.faults) {
      if (!relaunches(fault.kind) || result.faults[fault.index].fired > 0) continue;
      throw InputError({history.source()},
                       fmt::format("the history is cut off: nothing follows the restart at batch {}", fault.batch));
    }
  }
}

}  // namespace misstep::checker
