#include "harness/compare/causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "harness/support/text.h"

namespace misstep::compare {
namespace {

/// What went into an update.
struct Intake {
  std::int64_t samples = 0;
  std::int64_t units = 0;
  /// Each batch's weight for one of its units, and its number of units, by rising weight. Empty if one is unknown.
  std::vector<std::pair<double, std::int64_t>> unit_weights;
  const BatchResult* dropped = nullptr;

  explicit Intake(const WindowRow& window) {
    bool known = true;
    for (const BatchResult& batch : window.batches) {
      if (batch.units == 0) continue;
      if (batch.weight == 0) {
        dropped = dropped != nullptr ? dropped : &batch;
        continue;
      }
      samples += batch.samples;
      units += batch.units;
      known = known && batch.weight && std::isfinite(*batch.weight);
      if (known) unit_weights.emplace_back(*batch.weight / static_cast<double>(batch.units), batch.units);
    }
    if (!known) unit_weights.clear();
    std::ranges::sort(unit_weights);
  }
};

/// Empty for a sound batch.
std::string trouble_in(const BatchResult& batch) {
  // In the order of BatchState.
  constexpr std::array kStates{"", "", "a non-finite loss", "a non-finite gradient", "out of memory", "cut short"};
  const std::string state = kStates[static_cast<std::size_t>(batch.state)];
  std::vector<std::string_view> faults;
  for (const FaultKind kind : batch.faults()) {
    if (kind != FaultKind::memory_limit || !state.empty()) faults.push_back(name_of(kind));
  }
  return faults.empty() ? state : fmt::format("{} injected", fmt::join(faults, ", "));
}

std::string name_of_batch(const Subject& subject, const BatchResult& batch) {
  return fmt::format("batch {}{}", batch.batch,
                     subject.scenario.trainer.ranks > 1 ? fmt::format(" of rank {}", batch.rank) : "");
}

std::optional<Cause> skipped_window(const Side& a, const Side& b) {
  if (a.update.skipped.has_value() == b.update.skipped.has_value()) return std::nullopt;
  const Side& side = a.update.skipped ? a : b;
  const Side& other = a.update.skipped ? b : a;
  return Cause{"skipped",
               fmt::format("{}, and {} did", describe_skip(side.subject, *side.update.skipped), other.label())};
}

std::optional<Cause> other_samples(const Side& a, const Intake& in_a, const Side& b, const Intake& in_b) {
  if (in_a.samples == in_b.samples) return std::nullopt;
  std::string text = fmt::format("the update of {} holds {}, and that of {} holds {}", a.label(),
                                 counted(in_a.samples, "sample"), b.label(), in_b.samples);
  const Side& fewer = in_a.samples < in_b.samples ? a : b;
  if (const BatchResult* dropped = (&fewer == &a ? in_a : in_b).dropped) {
    const std::string trouble = trouble_in(*dropped);
    text = fmt::format("{} dropped {}{}", fewer.label(), name_of_batch(fewer.subject, *dropped),
                       trouble.empty() ? "" : " (" + trouble + ")");
  }
  return Cause{"samples", text};
}

std::optional<Cause> other_faults(const Side& a, const Side& b) {
  for (const auto& [side, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    for (const FaultKind kind : side->update.faults) {
      if (!other->update.faults.contains(kind))
        return Cause{"faults", fmt::format("{} struck {} and not {}", name_of(kind), side->label(), other->label())};
    }
  }
  return std::nullopt;
}

/// Digests can be compared only if the samples were cut into the same batches.
std::optional<Cause> other_data(const Side& a, const Intake& in_a, const Side& b, const Intake& in_b) {
  const bool cut_alike = a.update.data.size() == b.update.data.size() &&
                         a.update.row.batches.size() == b.update.row.batches.size() &&
                         a.subject.scenario.trainer.ranks == b.subject.scenario.trainer.ranks;
  if (in_a.samples != in_b.samples || (in_a.units == in_b.units && (!cut_alike || a.update.data == b.update.data)))
    return std::nullopt;
  return Cause{"data", "their batches hold different data"};
}

std::string describe_weights(const Intake& intake) {
  const auto units = static_cast<double>(intake.units);
  const double low = intake.unit_weights.front().first * units;
  const double high = intake.unit_weights.back().first * units;
  constexpr double kSameInFourDigits = 5e-4;
  return high - low < kSameInFourDigits * high
             ? fmt::format("{:.4g}/{}", high, intake.units)
             : fmt::format("from {:.4g}/{} to {:.4g}/{}", low, intake.units, high, intake.units);
}

std::optional<Cause> other_weights(const Side& a, const Intake& in_a, const Side& b, const Intake& in_b,
                                   double tolerance) {
  if (in_a.unit_weights.empty() || in_b.unit_weights.empty() || in_a.units != in_b.units) return std::nullopt;
  // Pairs the units off in order of weight, which is the closest that the two can be.
  auto left = in_a.unit_weights;
  auto right = in_b.unit_weights;
  double apart = 0;
  double whole = 0;
  while (!left.empty()) {
    const std::int64_t units = std::min(left.back().second, right.back().second);
    apart += static_cast<double>(units) * std::pow(left.back().first - right.back().first, 2);
    whole += static_cast<double>(units) * std::pow(std::max(left.back().first, right.back().first), 2);
    for (auto* weights : {&left, &right}) {
      weights->back().second -= units;
      if (weights->back().second == 0) weights->pop_back();
    }
  }
  if (std::sqrt(apart) <= tolerance * std::sqrt(whole)) return std::nullopt;
  return Cause{"batch_weights", fmt::format("they weigh the batches differently: a {} counts {} in {}, and {} in {}",
                                            in_a.units == in_a.samples ? "sample" : "token", describe_weights(in_a),
                                            a.label(), describe_weights(in_b), b.label())};
}

std::optional<Cause> other_clipping(const Side& a, const Side& b, double tolerance) {
  // Under one limit, a gradient that was clipped is never the shorter.
  const Update& shorter = a.update.gradient.norm < b.update.gradient.norm ? a.update : b.update;
  const double longer = std::max(a.update.gradient.norm, b.update.gradient.norm);
  if (shorter.clip >= 1 || longer <= shorter.gradient.norm * (1 + tolerance)) return std::nullopt;
  const auto describe = [](const Side& side) {
    return side.update.clip < 1 ? fmt::format("{} clips it to {:.4g}", side.label(), side.update.gradient.norm)
                                : fmt::format("{} leaves it at {:.4g}", side.label(), side.update.gradient.norm);
  };
  return Cause{"clipping",
               fmt::format("they limit the gradient's norm differently: {}, and {}", describe(a), describe(b))};
}

}  // namespace

std::vector<Cause> measured_causes(const Side& a, const Side& b, double tolerance) {
  const Intake in_a(a.update.row);
  const Intake in_b(b.update.row);
  std::vector<Cause> causes;
  for (const auto& cause :
       {skipped_window(a, b), other_samples(a, in_a, b, in_b), other_faults(a, b), other_data(a, in_a, b, in_b),
        other_weights(a, in_a, b, in_b, tolerance), other_clipping(a, b, tolerance)}) {
    if (cause) causes.push_back(*cause);
  }
  return causes;
}

std::string describe_skip(const Subject& subject, const WindowRow& window) {
  std::string trouble;
  for (const BatchResult& batch : window.batches) {
    if (trouble.empty() && !trouble_in(batch).empty())
      trouble = fmt::format(" ({} at {})", trouble_in(batch), name_of_batch(subject, batch));
  }
  const Policy& policy = subject.scenario.trainer;
  if (trouble.empty() && std::ssize(window.batches) < policy.accumulation * policy.ranks)
    trouble = fmt::format(" (a short one, of {})", counted(std::ssize(window.batches), "batch", "batches"));
  return fmt::format("{} did not apply window {}{}", subject.label, window.index, trouble);
}

std::string describe_end(const Subject& subject) {
  // In the order of Outcome.
  constexpr std::array kEnds{"completed", "stopped", "ran out of memory", "deadlocked", "crashed", "timed out"};
  const Result& result = subject.result;
  const bool tell_why = result.outcome == Outcome::stopped && !result.reason.empty();
  return fmt::format("{} {}{}", subject.label, kEnds[static_cast<std::size_t>(*result.outcome)],
                     tell_why ? " (" + result.reason + ")" : "");
}

std::string share(double value) {
  constexpr double kLeastPercentage = 1e-3;  // 0.1%, the least that one decimal shows.
  return value == 0                 ? "0"
         : value < kLeastPercentage ? fmt::format("{:.1e}", value)
                                    : fmt::format("{:.1f}%", 100 * value);
}

}  // namespace misstep::compare
