#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/support/names.h"

namespace misstep {

enum class FaultKind {
  nan_loss,
  inf_loss,
  nan_activation,
  grad_overflow,
  nan_grad,
  inf_grad,
  memory_limit,
  alloc_failure,
  rank_drift,
  rank_short,
  rank_stall,
  rank_kill,
  degenerate_batch,
  restart,
  nan_metric,
  flat_metric,
  loss_spike,
  preempt,
};

/// It ends the run's processes, which are then started again.
constexpr bool relaunches(FaultKind kind) { return kind == FaultKind::restart || kind == FaultKind::preempt; }

/// It makes a gradient far too large, and leaves it finite where the precision allows.
constexpr bool makes_spike(FaultKind kind) { return kind == FaultKind::grad_overflow || kind == FaultKind::loss_spike; }

/// It strikes evaluations, and not batches.
constexpr bool strikes_metric(FaultKind kind) {
  return kind == FaultKind::nan_metric || kind == FaultKind::flat_metric;
}

struct FaultInfo {
  std::string_view name;
  std::string_view effect;
  std::string_view options;
  int since = 1;  ///< The first `kCatalogue` that had it.
};

/// In the order of FaultKind.
inline constexpr std::array kFaultCatalogue{
    FaultInfo{"nan_loss", "The loss times NaN: the loss and its gradients are NaN.", ""},
    FaultInfo{"inf_loss", "The loss plus infinity: the gradients stay finite.", ""},
    FaultInfo{"nan_activation", "A module's output becomes NaN, so that it reaches BatchNorm.",
              "`module`: its name (default: the first)."},
    FaultInfo{"grad_overflow", "The gradient is multiplied on its way back. fp16 overflows; fp32 and bf16 get a spike.",
              "`factor` (default: 2^40 over the loss scale). `lasting`: under a loss scale above 1, true strikes every "
              "later batch too, until the scale is lower than it was."},
    FaultInfo{"nan_grad", "One gradient element becomes NaN, under a finite loss.",
              "`after_reduce`: true strikes after the ranks have summed, so it stays on one."},
    FaultInfo{"inf_grad", "One gradient element becomes infinite, under a finite loss.",
              "`after_reduce`, as for `nan_grad`."},
    FaultInfo{"memory_limit", "The allocator refuses whatever would exceed a budget.",
              "`bytes` (a number, or such as \"512MiB\"), or `of_peak`: a multiple of the clean run's peak."},
    FaultInfo{"alloc_failure", "One allocation fails.", "`phase`: `forward` (default), `backward` or `update`."},
    FaultInfo{"rank_drift", "A rank's copy of the shared state is changed.", "`what`: `weights` (default) or `scale`."},
    FaultInfo{"rank_short", "A rank's data ends before this batch, for the rest of the epoch.", ""},
    FaultInfo{"rank_stall", "A rank pauses before the batch.", "`seconds` (default: 1)."},
    FaultInfo{"rank_kill", "A rank is killed with SIGKILL before the batch.", ""},
    FaultInfo{"degenerate_batch", "The batch is valid but extreme.",
              "`how`: `no_labels` (default), `zeros`, `all_masked`, `too_short` or `large`. `samples`: the places in "
              "the batch to change (default: all)."},
    FaultInfo{"restart", "Every rank is killed with SIGKILL, once, and the run resumes from its last checkpoint.",
              "`during`: `batch` (default) kills before the batch; `save`, halfway through the next save after it."},
    FaultInfo{"nan_metric", "In the next evaluation every loss is NaN, and the accuracy falls.", "", 3},
    FaultInfo{"flat_metric",
              "The next evaluation is no better: it has the very results of the one before it or, in the built-in "
              "trainer, of the best.",
              "", 3},
    FaultInfo{"loss_spike", "The loss and its gradient are too large, and finite.", "`factor` (default: 1000).", 3},
    FaultInfo{
        "preempt",
        "Every rank gets SIGTERM before the batch, once, and SIGKILL if it outlasts the grace period. Then the run "
        "resumes.",
        "`grace`: in batches (default: two windows and one batch). `during`: `save` sends the SIGKILL halfway "
        "through a save in that period.",
        3},
};

template <>
inline constexpr auto kNames<FaultKind> = [] {
  std::array<std::string_view, kFaultCatalogue.size()> names;
  std::ranges::transform(kFaultCatalogue, names.begin(), &FaultInfo::name);
  return names;
}();

enum class Phase { forward, backward, update };
template <>
inline constexpr auto kNames<Phase> = std::to_array<std::string_view>({"forward", "backward", "update"});

enum class Drift { weights, scale };
template <>
inline constexpr auto kNames<Drift> = std::to_array<std::string_view>({"weights", "scale"});

enum class During { batch, save };
template <>
inline constexpr auto kNames<During> = std::to_array<std::string_view>({"batch", "save"});

enum class Degenerate { no_labels, zeros, all_masked, too_short, large };
template <>
inline constexpr auto kNames<Degenerate> =
    std::to_array<std::string_view>({"no_labels", "zeros", "all_masked", "too_short", "large"});

/// Batches, ranks or samples: those that are listed or, with none listed, an inclusive range. By default, all.
struct Selection {
  std::vector<std::int64_t> listed;
  std::int64_t from = 0;
  std::optional<std::int64_t> to;

  [[nodiscard]] bool contains(std::int64_t number) const {
    if (!listed.empty()) return std::ranges::find(listed, number) != listed.end();
    return number >= from && number <= to.value_or(number);
  }
  /// Whether it has any number of this inclusive range.
  [[nodiscard]] bool meets(std::int64_t first, std::int64_t last) const {
    if (listed.empty()) return std::max(from, first) <= std::min(to.value_or(last), last);
    return std::ranges::any_of(listed, [&](std::int64_t number) { return number >= first && number <= last; });
  }
  [[nodiscard]] std::int64_t lowest() const { return listed.empty() ? from : std::ranges::min(listed); }
  [[nodiscard]] bool endless() const { return listed.empty() && !to; }
  /// The highest number that was written down.
  [[nodiscard]] std::int64_t highest() const { return listed.empty() ? to.value_or(from) : std::ranges::max(listed); }
};

/// Far beyond what batches differ by, and an ordinary loss times this still fits fp16.
inline constexpr double kLossSpikeFactor = 1000;

/// A number of bytes, which a file may also write with a unit.
struct ByteCount {
  std::int64_t count = 0;
};

struct Fault {
  FaultKind kind = FaultKind::nan_loss;
  Selection batch;
  Selection rank;
  // Each of the rest belongs to the kinds that kFaultCatalogue lists it under.
  std::optional<std::string> module;
  std::optional<double> factor;
  bool after_reduce = false;
  std::optional<ByteCount> bytes;
  std::optional<double> of_peak;
  Phase phase = Phase::forward;
  Drift what = Drift::weights;
  double seconds = 1;
  Degenerate how = Degenerate::no_labels;
  Selection samples;
  During during = During::batch;
  bool lasting = false;
  std::optional<std::int64_t> grace;

  [[nodiscard]] bool targets(int rank_number, std::int64_t batch_number) const {
    return rank.contains(rank_number) && batch.contains(batch_number);
  }
};

}  // namespace misstep
