#include "harness/compare/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "harness/checker/tolerance.h"
#include "harness/compare/causes.h"
#include "harness/compare/first_parting.h"

namespace misstep::compare {
namespace {

using Both = std::array<const Subject*, 2>;

/// The tolerance is for the worst gradient of a run, and most values are so many times closer.
constexpr double kUsualMargin = 8;

struct Batches {
  std::int64_t first = 0;
  std::int64_t last = 0;
};

/// The windows from the last update that agrees to the next. The last is what follows if the run ends before that.
std::vector<Batches> windows_after(const Result& result, std::int64_t updates) {
  std::vector<Batches> windows;
  std::int64_t applied = 0;
  Batches previous{0, -1};
  result.windows.for_each([&](const WindowRow& row) {
    if (row.batches.empty() || applied > updates) return;
    const auto [first, last] = std::ranges::minmax(row.batches, {}, &BatchResult::batch);
    previous = {first.batch, last.batch};
    if (applied == updates) windows.push_back(previous);
    applied += row.applied ? 1 : 0;
  });
  if (applied <= updates) windows.push_back({previous.last + 1, previous.last + 1});
  return windows;
}

/// Windows that both runs skip, as while a loss scale finds its level, are passed over.
std::array<Batches, 2> batches_to_trace(const Both& both, std::int64_t updates) {
  const std::array windows{windows_after(both[0]->result, updates), windows_after(both[1]->result, updates)};
  const std::size_t skipped = std::min(windows[0].size(), windows[1].size()) - 1;
  return {windows[0][skipped], windows[1][skipped]};
}

/// After so many `updates`.
Noise noise_between(const Both& both, const Pair& pair, std::int64_t updates) {
  Noise noise;
  for (const Subject* subject : both) {
    const Precision precision = subject->result.precision.value_or(Precision::fp32);
    noise.most = std::max(noise.most, tolerance::gradient(precision));
    noise.usual = std::max(noise.usual, 2 * tolerance::roundoff(precision));
  }
  // The weights are as far apart by now as the earlier gradients were.
  for (std::size_t i = 0; i < pair.gaps.size() && std::cmp_less(i, updates); ++i)
    noise.most = std::fmax(noise.most, tolerance::kRoundoffs * pair.gaps[i].distance);
  noise.usual = std::max(noise.usual, noise.most / kUsualMargin);
  return noise;
}

/// Those that come before the window to trace. A gap that a switching ReLU might explain is worth a look too.
std::optional<std::int64_t> updates_before_trace(const Both& both, const Pair& pair) {
  if (pair.verdict != Likeness::equivalent) return pair.updates_agreed;
  for (std::int64_t update = 0; update < std::ssize(pair.gaps); ++update) {
    if (pair.gaps[update].distance > tolerance::kRoundoffs * noise_between(both, pair, update).most) return update;
  }
  return std::nullopt;
}

std::string at(const std::optional<std::string>& module, const std::optional<std::string>& source) {
  return (module ? " in module " + *module : "") + (source ? " at " + *source : "");
}

std::string describe(const Operation& operation) {
  const std::string line = at({}, operation.source);
  const std::string module = operation.module.value_or("the model");
  if (operation.stage == Stage::gradient) return fmt::format("the gradient of {} after `backward`{}", module, line);
  if (operation.stage > Stage::gradient) return fmt::format("{} on {}{}", operation.name, module, line);
  if (operation.name == "parameter") return "a parameter that is used" + at(operation.module, operation.source);
  if (operation.name == "input") return "the data that is used" + at(operation.module, operation.source);
  return operation.name + at(operation.module, operation.source);
}

std::string explain(const Both& both, const FirstParting& parting, std::size_t side) {
  const Operation& own = *parting.operations[side];
  const Operation* other = parting.operations[1 - side];
  const std::string& other_label = both[1 - side]->label;
  std::string text = "they first part at " + describe(own);
  if (other == nullptr) {
    text += fmt::format(", which only {} has", both[side]->label);
  } else if (describe(*other) != describe(own)) {
    text += fmt::format(", where {} has {}", other_label, describe(*other));
  }
  if (std::isnan(parting.distance)) {
    const std::size_t spoilt = parting.shown_at->values.nonfinite > 0 ? 1 : 0;
    return text + fmt::format(": it is not finite in {}, and is in {}", both[spoilt]->label, both[1 - spoilt]->label);
  }
  if (own.stage > Stage::backward) {
    const char* what = own.stage == Stage::step ? "the steps" : "the gradients";
    return text + fmt::format(": no operation before it differs, and {} are {} apart", what, share(parting.distance));
  }
  const char* measure = parting.has_same_batches ? "values are" : "values, over all samples, are on average";
  if (parting.shown_at == parting.operations[1])
    return text + fmt::format(": its {} {} apart", measure, share(parting.distance));
  const bool mixes = !parting.has_same_batches && other != nullptr && other->name == own.name;
  return text + fmt::format(": {}at {} the {} {} apart", mixes ? "it depends on how the samples are batched, and " : "",
                            describe(*parting.shown_at), measure, share(parting.distance));
}

/// Runs with other data part at once, and a NaN that only one of them has may come much later.
std::string own_nan(const Both& both) {
  for (std::size_t side = 0; side < both.size(); ++side) {
    const std::optional<FirstNonFinite>& nan = both[side]->result.first_nonfinite;
    if (!nan || nan->injected || !nan->op || both[1 - side]->result.first_nonfinite) continue;
    return fmt::format(". Only {} turns non-finite: in batch {} of rank {}, at {}{}", both[side]->label, nan->batch,
                       nan->rank, *nan->op, at(nan->module, nan->source));
  }
  return "";
}

Trace::Place place_of(const Subject& subject, const Operation& operation) {
  const Phase phase = operation.stage == Stage::forward    ? Phase::forward
                      : operation.stage <= Stage::gradient ? Phase::backward
                                                           : Phase::update;
  return {subject.label, phase, operation.name, operation.module, operation.source};
}

Trace find_trace(const Both& both, const Pair& pair, const LogOperations& log) {
  if (!both[0]->scenario.program || !both[1]->scenario.program)
    return {.reason = "nothing was traced: that takes two Python scripts, and not the built-in trainer"};
  const std::optional<std::int64_t> updates = updates_before_trace(both, pair);
  if (!updates) return {.reason = "nothing was traced, as no update differs by more than rounding"};
  const std::array<Batches, 2> batches = batches_to_trace(both, *updates);
  std::array<Operations, 2> runs;
  for (std::size_t side = 0; side < both.size(); ++side) {
    auto merged = merge_operations(log(*both[side], batches[side].first, batches[side].last));
    if (!merged)
      throw std::runtime_error(
          fmt::format("{} left no trace: that takes a Python script that calls its model", both[side]->label));
    runs[side] = std::move(*merged);
  }
  const bool steps_differ = pair.cause == "optimizer" || pair.cause == "learning_rate" || pair.cause == "nonfinite";
  const auto parting = find_first_parting(runs[0], runs[1], noise_between(both, pair, *updates), steps_differ);
  if (!parting) {
    const bool was_compiled = runs[0].was_compiled || runs[1].was_compiled;
    return {.reason = fmt::format(
                "no operation that both runs make in that window differs by more than noise{}{}",
                was_compiled ? ". A trace runs without `torch.compile`, so that may be the cause" : "", own_nan(both))};
  }
  const auto is_spoilt = [&](std::size_t side) {
    return parting->operations[side] != nullptr && parting->operations[side]->values.nonfinite > 0;
  };
  const std::size_t side = parting->operations[1] == nullptr || (is_spoilt(0) && !is_spoilt(1)) ? 0 : 1;
  Trace trace{.place = place_of(*both[side], *parting->operations[side]),
              .distance = parting->distance,
              .reason = explain(both, *parting, side) + (std::isnan(parting->distance) ? "" : own_nan(both))};
  if (const Operation* other = parting->operations[1 - side]) trace.other = place_of(*both[1 - side], *other);
  return trace;
}

/// An equivalent pair ends at the gap that follows so many `updates`.
void overturn(std::int64_t updates, Likeness verdict, const char* cause, const char* why, Pair& pair) {
  const Gap& gap = pair.gaps[updates];
  pair.updates_agreed = updates;
  pair.verdict = verdict;
  pair.window = gap.window;
  pair.cause = cause;
  pair.reason = fmt::format("the gradients are {} apart, and {}", share(gap.distance), why);
}

}  // namespace

void trace_pair(const Subject& first, const Subject& second, const LogOperations& log, Pair& pair) {
  const Both both{&first, &second};
  Trace& trace = pair.trace.emplace(find_trace(both, pair, log));
  if (pair.verdict != Likeness::equivalent || !trace.place) return;
  const std::int64_t updates = *updates_before_trace(both, pair);
  if (trace.other && trace.other->op == trace.place->op) {
    trace.reason = fmt::format("in window {}, as rounding may explain, {}", pair.gaps[updates].window, trace.reason);
  } else if (trace.place->phase == Phase::backward) {
    // A ReLU that rounding has switched leaves the forward pass as it was, and may be written in two ways.
    overturn(updates, Likeness::inconclusive, "operation",
             "the backward passes make different operations. A ReLU that rounding has switched would look the same; "
             "compare a shorter run, or in fp32",
             pair);
  } else {
    overturn(updates, Likeness::different, "operation", "the trace shows that rounding is not why", pair);
  }
}

void give_up_trace(const Subject& first, const Subject& second, std::string reason, Pair& pair) {
  pair.trace = {.reason = std::move(reason)};
  if (pair.verdict != Likeness::equivalent) return;
  if (const auto updates = updates_before_trace({&first, &second}, pair))
    overturn(*updates, Likeness::inconclusive, "untraced", "there is no trace to show that rounding is why", pair);
}

}  // namespace misstep::compare
