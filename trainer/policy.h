#pragma once

// What a training loop is meant to do, as plain data. The defaults are the `safe` preset.

#include <array>
#include <cstdint>
#include <optional>

namespace misstep {

enum class Precision { fp32, bf16, fp16 };
enum class Normalise { units, batches, fixed };
enum class Tail { step, drop, leak, span };
enum class BadLoss { backward, drop_batch, drop_window };
enum class BadGrads { skip, apply, stop, zero };
enum class Agreement { vote, implicit };
enum class Oom { stop, drop_window, split };

struct OptimizerPolicy {
  enum class Name { adamw, sgd };
  Name name = Name::adamw;
  double lr = 1e-3;
  std::optional<double> weight_decay;  ///< Unset, as in PyTorch: 0.01 for AdamW and 0 for SGD.
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
};

struct SchedulePolicy {
  enum class Name { constant, warmup, cosine, one_cycle };
  enum class Every { update, epoch };
  Name name = Name::constant;
  /// Steps of rise. Unset: the whole run for `warmup`, none for `cosine`, 30% of the run for `one_cycle`.
  std::optional<std::int64_t> warmup;
  Every every = Every::update;
};

struct CheckpointPolicy {
  std::int64_t every = 1;  ///< In windows.
  std::int64_t keep = 2;
};

struct PatiencePolicy {
  enum class Counts { loss, window };
  enum class Reset { clean, epoch, never };
  int limit = 10;  ///< The run stops when the count exceeds it.
  Counts counts = Counts::window;
  Reset reset = Reset::clean;
};

struct ScalerPolicy {
  enum class AtMin { clamp, stop };
  double initial = 65536;
  double growth = 2;
  double backoff = 0.5;
  int interval = 2000;
  int delay = 0;
  int hysteresis = 1;
  std::optional<double> min = 1;
  AtMin at_min = AtMin::clamp;
  bool refuse_infinite = true;
};

struct ScaleWatchPolicy {
  double low = 1;
  double high = 4294967296;
  int limit = 10;
};

struct OnSkipPolicy {
  enum class Schedule { hold, advance };
  enum class Buffers { restore, keep };
  Schedule schedule = Schedule::hold;
  Buffers buffers = Buffers::restore;
};

/// A window is skipped if its gradient's norm exceeds `factor` times the median of the last `windows` applied ones.
struct SpikePolicy {
  double factor = 10;
  std::int64_t windows = 8;
};

struct EarlyStopPolicy {
  std::int64_t patience = 3;  ///< The run stops after so many evaluations in a row that were no better than the best.
  double min_delta = 0;       ///< By how much the loss must fall to be better.
  std::optional<std::int64_t> every;  ///< In windows. Unset, it evaluates after each epoch.
};

struct Policy {
  Precision precision = Precision::fp32;
  std::int64_t accumulation = 1;
  int ranks = 1;
  OptimizerPolicy optimizer;
  SchedulePolicy schedule;
  std::optional<double> ema;
  std::optional<double> clip_norm = 1;
  std::optional<CheckpointPolicy> checkpoint;
  bool activation_checkpointing = false;
  Normalise normalise = Normalise::units;
  Tail tail = Tail::step;
  BadLoss bad_loss = BadLoss::drop_batch;
  BadGrads bad_grads = BadGrads::skip;
  std::optional<PatiencePolicy> patience = PatiencePolicy{};
  std::optional<ScalerPolicy> scaler = ScalerPolicy{};  ///< Used in fp16 only.
  std::optional<ScaleWatchPolicy> scale_watch;
  OnSkipPolicy on_skip;
  Agreement agreement = Agreement::vote;
  std::optional<std::int64_t> replica_check = 100;  ///< In windows.
  Oom oom = Oom::split;
  std::optional<SpikePolicy> spike;
  std::optional<EarlyStopPolicy> early_stop;
};

}  // namespace misstep
