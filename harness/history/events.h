#pragma once

// What a probe records of one rank. docs/formats.md describes each field.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "harness/history/whole_run_events.h"
#include "harness/scenario/scenario.h"

namespace misstep::history {

/// Format 1 held one run. From format 2 on, the other runs that a verdict rests on may follow it.
inline constexpr int kFormat = 2;

using Sketch = std::array<double, 32>;

/// What is kept of a set of tensors.
struct Summary {
  Sketch sketch{};  ///< Linear in the tensors. Meaningless if any element is not finite.
  double norm = 0;
  std::int64_t nonfinite = 0;
  std::string digest;

  [[nodiscard]] bool finite() const { return nonfinite == 0; }
  [[nodiscard]] bool zero() const { return finite() && norm == 0; }
};

struct State {
  Summary weights;
  std::optional<Summary> first_moment;
  Summary optimizer;  ///< The rest of its state. No sketch is kept of this or of the buffers.
  std::optional<Summary> ema;
  Summary buffers;
  double scale = 1;
  std::optional<std::int64_t> patience;  ///< The loop's count of failures.
};

/// Which optimizer an event is about, in a program that has several. Unset, it is the first.
using Lane = std::optional<std::int64_t>;

struct Start {
  std::string device;
  std::int64_t parameters = 0;
  bool mixes_samples = false;
  State state;
  std::optional<std::int64_t> window;  ///< The next one, if the loop has resumed from a checkpoint.
  Lane lane;
  std::optional<Precision> precision;  ///< Of the weights and their gradients.
  std::optional<std::string> optimizer;
  // Of the optimizer's first group, where it has them.
  std::optional<double> weight_decay;
  std::optional<double> beta1;
  std::optional<double> beta2;
  std::optional<double> eps;
  std::optional<double> momentum;
  std::optional<double> dampening;
  std::optional<bool> nesterov;
  std::optional<std::string> layout;  ///< How the ranks split the model or the optimizer, in words.
  std::optional<bool> sharded;        ///< No rank holds all the weights, so each summary is a sum over several.
  /// The ranks that may have this one's batches by design, as in a pipeline or under tensor parallelism.
  std::optional<std::vector<std::int64_t>> shares_data;
  Source stepped_at;                    ///< A step before the first batch, whose effect is in `state`.
  std::optional<std::string> compiler;  ///< The backend of `torch.compile`, if that has compiled anything so far.
};

struct Batch {
  std::int64_t batch = 0;
  std::int64_t samples = 0;
  std::int64_t units = 0;
  std::string data;
  double scale = 1;
  std::optional<std::int64_t> epoch;
  std::optional<double> lr;
  Source scheduled_at;                   ///< The last step of a scheduler.
  std::optional<std::string> random;     ///< A digest of each global generator's state, joined by dots.
  std::optional<std::int64_t> position;  ///< In the data loader's pass.
  std::optional<std::int64_t> rows;      ///< The sum of a digest of each sample, however they are batched.
};

/// A forward pass begins, over the batch or a part of it.
struct Forward {
  std::int64_t first_sample = 0;
  std::int64_t samples = 0;
  std::int64_t units = 0;
  // Tensors that an earlier pass saved for its backward pass, and that are still alive.
  std::int64_t held_tensors = 0;
  std::int64_t held_bytes = 0;
  std::optional<std::int64_t> held_from;
  std::optional<std::int64_t> held_of_bytes;  ///< All that that pass had saved.
  std::optional<std::int64_t> held_graphs;    ///< Of the last few batches, those of whose graph a real part is alive.
  Source source;
  std::optional<std::int64_t> held_losses;  ///< Earlier batches whose autograd nodes are alive. Counted now and then.
};

struct Loss {
  double value = 0;
  Precision precision = Precision::fp32;
  std::optional<std::string> noise;   ///< A digest of the generator's state, if the pass drew from it.
  std::optional<std::int64_t> units;  ///< Where only the loss shows them.
  Source source;
  std::optional<double> weighted_units;  ///< The sum of their weights, if the loss is divided by that.
};

struct Backward {
  bool completed = true;
  double seed = 0;  ///< The gradient that entered the loss.
  Summary before;   ///< The accumulated gradient.
  Summary added;    ///< This pass's own.
  Lane lane;
  std::optional<Summary> after;       ///< The accumulated gradient, which the pass may have reduced over the ranks.
  std::optional<std::string> site;    ///< Tells one loss of the program from another.
  std::optional<std::int64_t> terms;  ///< Of that loss.
  Source cleared_at;                  ///< The last `zero_grad` since the pass before.
  Source source;
  std::optional<bool> linear;      ///< False if the loss is no multiple of its term, as under a square root.
  std::optional<bool> recomputed;  ///< Activation checkpointing ran a part of the forward pass again.
  std::optional<Summary> shard;    ///< This rank's part of `after`, as far as it has been reduced.
  /// `before` holds a gradient that was waiting for its reduction when `zero_grad` was called.
  std::optional<bool> outlasted_clear;
};

struct OutOfMemory {
  Phase phase = Phase::forward;
};

/// Or a message to one peer.
struct Collective {
  std::string op;
  std::string purpose;
  std::string dtype;
  std::int64_t count = 0;
  Source source;
  std::optional<std::vector<std::int64_t>> ranks;  ///< Of its group, unless that has all.
  std::optional<std::int64_t> peer;                ///< Of a `send` or a `recv`.
  /// The rank waits for its message of this number, from 1. Without it, the rank only starts one and goes on.
  std::optional<std::int64_t> awaits;

  [[nodiscard]] bool is_of_all() const { return !ranks && !peer; }

  bool operator==(const Collective& other) const {
    return op == other.op && purpose == other.purpose && dtype == other.dtype && count == other.count &&
           ranks == other.ranks && peer == other.peer && awaits == other.awaits;
  }
};

/// The window's gradient, complete and not yet judged.
struct Gradient {
  std::optional<Summary> sent;  ///< This rank's part, as it left for the others.
  Summary held;
  Lane lane;
  Source source;
  // Of the GradScaler that steps it.
  std::optional<double> scale;
  std::optional<std::int64_t> scaler;  ///< Tells one from another.
  Source scaler_made_at;
  std::optional<std::int64_t> optimizer;  ///< Which one steps, of those that share these parameters.
  std::optional<bool> buffered;           ///< It lies in buffers of the program's own, and not in `.grad`.
  std::optional<Summary> shard;           ///< This rank's part of `held`.
};

struct WindowEnd {
  double multiplier = 0;
  double clip = 1;
  double lr = 0;
  State state;
  std::int64_t peak_bytes = 0;
  std::int64_t host_syncs = 0;
  Lane lane;
  std::optional<bool> changed;  ///< By the optimizer's call itself, where it had to change nothing.
};

struct FaultFired {
  std::int64_t index = 0;  ///< In the scenario's list.
  FaultKind kind = FaultKind::nan_loss;
  std::int64_t batch = 0;
  std::optional<State> state;  ///< After a drift.
};

/// The first non-finite value of a batch.
struct NonFinite {
  std::int64_t batch = 0;
  Phase phase = Phase::forward;
  std::optional<std::string> module;
  std::optional<std::string> op;
  std::optional<std::string> source;  ///< The user's file and line.
  std::optional<bool> injected;       ///< Whether a fault made this very value, if the probe saw that.
};

struct Checkpoint {
  bool saved = true;
  std::int64_t nonfinite = 0;  ///< In the file as it was read back.
  Source source;
  std::optional<bool> replaces;         ///< The path held a save with fewer non-finite values.
  std::optional<std::int64_t> kept;     ///< How many of the run's checkpoints exist.
  std::optional<WeightsSaved> weights;  ///< Unset for a file that holds something else.
  std::optional<bool> copy;             ///< Of a file that the run had saved.
};

struct Evaluation {
  std::int64_t samples = 0;
  double accuracy = 0;
};

enum class Ending { completed, stopped, out_of_memory, crashed, blocked, timeout, error };

struct End {
  Ending ending = Ending::completed;
  std::string reason;
  std::int64_t peak_bytes = 0;
  std::optional<bool> cut;  ///< The probe ended the run, as it had its evidence.
  Source source;
  std::optional<bool> redirected;  ///< From CUDA to the CPU.
  std::optional<bool> joins;       ///< The program provides for ranks with uneven inputs.
  std::optional<bool> catches_sigterm;
  std::optional<bool> allocator;  ///< False if a script's memory was estimated from its tensors, and not measured.
  std::optional<std::int64_t> epoch_batches;  ///< How many the loader that it trains on has, before any shortening.
  std::optional<bool> follows_loader;         ///< Its last window of an epoch depends on no length but the loader's.
  std::optional<StaleState> stale_state;
};

/// The rank's events from here on are those of a new process.
struct Launch {
  bool reference = false;  ///< It runs from the beginning, without restarts. Otherwise it resumes.
};

/// A program has clipped its gradient in place.
struct Clip {
  Lane lane;
  Summary before;
  Summary after;
  bool by_norm = true;
  std::optional<double> limit;
  Source source;
  std::optional<Summary> shard;  ///< This rank's part of `before`.
};

using Event =
    std::variant<Start, Batch, Forward, Loss, Backward, OutOfMemory, Collective, Gradient, WindowEnd, FaultFired,
                 NonFinite, Checkpoint, Evaluation, End, Launch, Clip, Parameters, Mode, Metric, LoaderPass>;

/// In the order of Event.
inline constexpr auto kEventTypes = name_list(
    "start", "batch", "forward", "loss", "backward", "out_of_memory", "collective", "gradient", "window", "fault",
    "nonfinite", "checkpoint", "evaluation", "end", "launch", "clip", "parameters", "mode", "metric", "loader");

}  // namespace misstep::history

template <>
inline constexpr auto misstep::kNames<misstep::history::Ending> =
    misstep::name_list("completed", "stopped", "out_of_memory", "crashed", "blocked", "timeout", "error");
