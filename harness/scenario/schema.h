#pragma once

// Every key of a scenario, once. The reader and the writer are both visitors over these lists: `field(key, member)`,
// or `field(key, member, range)` for a number.

#include <cfloat>
#include <string_view>

#include "harness/scenario/most_ranks.h"
#include "harness/scenario/scenario.h"

namespace misstep::schema {

struct Range {
  double low = 0;
  double high = 1e15;
  bool open_low = false;
  bool open_high = false;
};

inline constexpr Range kCount{1, 1e9};
inline constexpr Range kCountOrZero{0, 1e9};
inline constexpr Range kPositive{.low = 0, .high = FLT_MAX, .open_low = true};
inline constexpr Range kNonNegative{0, FLT_MAX};
inline constexpr Range kFraction{.low = 0, .high = 1, .open_high = true};
inline constexpr Range kScale{FLT_MIN, FLT_MAX};

void fields(auto& field, OptimizerPolicy& optimizer) {
  field("name", optimizer.name);
  field("lr", optimizer.lr, kNonNegative);
  field("weight_decay", optimizer.weight_decay, kNonNegative);
  field("betas", optimizer.betas, kFraction);
  field("eps", optimizer.eps, kScale);
  field("momentum", optimizer.momentum, kFraction);
  field("dampening", optimizer.dampening, kFraction);
  field("nesterov", optimizer.nesterov);
}

void fields(auto& field, SchedulePolicy& schedule) {
  field("name", schedule.name);
  field("warmup", schedule.warmup, kCountOrZero);
  field("every", schedule.every);
}

void fields(auto& field, CheckpointPolicy& checkpoint) {
  field("every", checkpoint.every, kCount);
  field("keep", checkpoint.keep, kCount);
}

void fields(auto& field, PatiencePolicy& patience) {
  field("limit", patience.limit, kCountOrZero);
  field("counts", patience.counts);
  field("reset", patience.reset);
}

void fields(auto& field, ScalerPolicy& scaler) {
  field("initial", scaler.initial, kScale);
  field("growth", scaler.growth, Range{1, FLT_MAX});
  field("backoff", scaler.backoff, Range{.low = 0, .high = 1, .open_low = true});
  field("interval", scaler.interval, kCount);
  field("delay", scaler.delay, kCountOrZero);
  field("hysteresis", scaler.hysteresis, kCount);
  field("min", scaler.min, kNonNegative);
  field("at_min", scaler.at_min);
  field("refuse_infinite", scaler.refuse_infinite);
}

void fields(auto& field, ScaleWatchPolicy& watch) {
  field("low", watch.low, kNonNegative);
  field("high", watch.high, Range{.low = 0, .high = DBL_MAX, .open_low = true});
  field("limit", watch.limit, kCountOrZero);
}

void fields(auto& field, OnSkipPolicy& on_skip) {
  field("schedule", on_skip.schedule);
  field("buffers", on_skip.buffers);
}

void fields(auto& field, SpikePolicy& spike) {
  field("factor", spike.factor, Range{.low = 1, .high = FLT_MAX, .open_low = true});
  field("windows", spike.windows, Range{1, 1e4});
}

void fields(auto& field, EarlyStopPolicy& early_stop) {
  field("patience", early_stop.patience, kCountOrZero);
  field("min_delta", early_stop.min_delta, kNonNegative);
  field("every", early_stop.every, kCount);
}

/// The keys that a preset's values depend on.
void preset_inputs(auto& field, Policy& policy) {
  field("precision", policy.precision);
  field("accumulation", policy.accumulation, kCount);
  field("ranks", policy.ranks, Range{1, kMostRanksInRun});
}

void fields(auto& field, Policy& policy) {
  preset_inputs(field, policy);
  field("optimizer", policy.optimizer);
  field("schedule", policy.schedule);
  field("ema", policy.ema, kFraction);
  field("clip_norm", policy.clip_norm, kPositive);
  field("checkpoint", policy.checkpoint);
  field("activation_checkpointing", policy.activation_checkpointing);
  field("normalise", policy.normalise);
  field("tail", policy.tail);
  field("bad_loss", policy.bad_loss);
  field("bad_grads", policy.bad_grads);
  field("patience", policy.patience);
  field("scaler", policy.scaler);
  field("scale_watch", policy.scale_watch);
  field("on_skip", policy.on_skip);
  field("agreement", policy.agreement);
  field("replica_check", policy.replica_check, kCount);
  field("oom", policy.oom);
  field("spike", policy.spike);
  field("early_stop", policy.early_stop);
}

void fields(auto& field, Workload& workload) {
  field("model", workload.model);
  field("samples", workload.samples, Range{1, 1e8});
  field("batch_size", workload.batch_size, Range{1, 1e6});
  field("epochs", workload.epochs, Range{1, 1e6});
  field("data", workload.data);
  field("holdout", workload.holdout, kFraction);
  field("shuffle", workload.shuffle);
  field("width", workload.width, Range{1, 65536});
  field("depth", workload.depth, Range{1, 1024});
  field("length", workload.length, Range{2, 16384});
  field("dropout", workload.dropout, kFraction);
  field("input_scale", workload.input_scale, Range{0, 1e9});
  field("batch_norm", workload.batch_norm);
  field("guards", workload.guards);
  field("label", workload.table.label);
  field("header", workload.table.header, kCountOrZero);
  field("footer", workload.table.footer, kCountOrZero);
  field("comments", workload.table.comments);
  field("decimal", workload.table.decimal);
}

void fields(auto& field, Fault& fault) {
  field("kind", fault.kind);
  field("batch", fault.batch);
  field("rank", fault.rank);
  switch (fault.kind) {
    case FaultKind::nan_activation:
      return field("module", fault.module);
    case FaultKind::grad_overflow:
      field("factor", fault.factor, Range{-DBL_MAX, DBL_MAX});
      return field("lasting", fault.lasting);
    case FaultKind::nan_grad:
    case FaultKind::inf_grad:
      return field("after_reduce", fault.after_reduce);
    case FaultKind::memory_limit:
      field("bytes", fault.bytes);
      return field("of_peak", fault.of_peak, Range{.low = 0, .high = 1e6, .open_low = true});
    case FaultKind::alloc_failure:
      return field("phase", fault.phase);
    case FaultKind::rank_drift:
      return field("what", fault.what);
    case FaultKind::rank_stall:
      return field("seconds", fault.seconds, Range{0, 1e9});
    case FaultKind::degenerate_batch:
      field("how", fault.how);
      return field("samples", fault.samples);
    case FaultKind::restart:
      return field("during", fault.during);
    case FaultKind::loss_spike:
      return field("factor", fault.factor, Range{.low = 0, .high = 1e30, .open_low = true});
    case FaultKind::preempt:
      field("grace", fault.grace, kCountOrZero);
      return field("during", fault.during);
    default:
      return;
  }
}

void fields(auto& field, ExpectedNonFinite& first) {
  field("rank", first.rank, kCountOrZero);
  field("batch", first.batch);
  field("phase", first.phase);
  field("module", first.module);
  field("injected", first.injected);
  field("op", first.op);
}

void fields(auto& field, Expectation& expect) {
  field("outcome", expect.outcome);
  field("violated", expect.violated);
  field("warned", expect.warned);
  field("reason", expect.reason);
  field("batches_run", expect.batches_run);
  field("skipped", expect.skipped);
  field("final_scale", expect.final_scale, kNonNegative);
  field("first_nonfinite", expect.first_nonfinite);
  field("checkpoints_refused", expect.checkpoints_refused);
  field("min_accuracy", expect.min_accuracy, Range{0, 1});
}

inline constexpr Range kTimeout{.low = 0, .high = 1e6, .open_low = true};

void fields(auto& field, Scenario& scenario) {
  field("format", scenario.format, kCount);
  field("name", scenario.name);
  field("about", scenario.about);
  field("tags", scenario.tags);
  field("seed", scenario.seed, Range{.low = 0, .high = DBL_MAX});
  field("device", scenario.device);
  field("threads", scenario.threads, Range{1, 256});
  field("bucket_bytes", scenario.bucket_bytes);
  field("timeout", scenario.timeout, kTimeout);
  field("rerun", scenario.rerun);
  field("workload", scenario.workload);
  field("command", scenario.program.command);
  field("directory", scenario.program.directory);
  field("resume", scenario.program.resume);
  field("batches", scenario.program.batches, kCount);
  field("redirect", scenario.program.redirect);
  field("fork", scenario.program.fork);
  field("needs", scenario.program.needs);
  field("loss", scenario.program.loss);
  field("local", scenario.program.local);
  field("shorten", scenario.program.shorten);
  field("protect", scenario.program.protect);
  field("against_ranks", scenario.program.against_ranks, Range{1, kMostRanksInRun});
  field("trainer", scenario.trainer);
  field("defect", scenario.defect);
  field("faults", scenario.faults);
  field("expect", scenario.expect);
}

}  // namespace misstep::schema
