#pragma once

// The scalar half of the guarded update: from a window's evidence to its decision, the next loss scale and the
// patience count. It runs on the device, between the two passes, so that the host never has to wait for a gradient.

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "trainer/kernels/host_device.h"

namespace misstep::kernels {

struct GradientStats {
  double sum_squares;  ///< NaN if any element is NaN; otherwise infinite if any element is.
  std::int64_t nonfinite;
};

enum class Stop : std::int32_t {
  none,
  patience,
  bad_gradients,
  scale_at_min,
  scale_watch,
  drift,
  early_stop,
  requested
};

struct GuardState {
  float scale;
  std::int32_t patience;
  std::int32_t clean_windows;
  std::int32_t credit;
  std::int32_t windows_outside_band;
  // The open window.
  std::int32_t bad_losses;
  double loss_sum;
  double loss_units;
};

/// What the host knows of its own window without asking the device.
struct Tally {
  double batches_begun;
  double batches;  ///< Accepted.
  double units;    ///< Of the accepted batches.
  double lost_to_memory;
  double dropped;
  double out_of_patience;
};

/// One rank's row of the vote. Every field is a double, so that one summing all-reduce gathers all the rows.
struct Ballot {
  Tally tally;
  double bad_losses;
  double bad_gradients;
  double scale;
};

struct ScalerRules {
  bool enabled;
  bool stop_at_min;
  bool refuse_infinite;
  float growth;
  float backoff;
  float min;  ///< 0 for none.
  std::int32_t interval;
  std::int32_t delay;
  std::int32_t hysteresis;
};

enum class Divisor : std::int32_t { units, batches, ranks };

struct GuardRules {
  std::int32_t rank;
  std::int32_t ranks;
  bool vote;
  bool discard;  ///< The window is a tail that is never applied.
  bool apply_bad_gradients;
  bool stop_on_bad_gradients;
  bool patience_resets_when_clean;
  std::int32_t patience_limit;  ///< Negative unless windows are counted.
  std::int32_t watch_limit;     ///< Negative for no watch.
  double watch_low;
  double watch_high;
  Divisor divisor;
  double loss_divisor;  ///< What each loss was divided by on its way into backward, and the update must undo.
  double clip_norm;     ///< 0 for none.
  ScalerRules scaler;
  double spike_norm;  ///< Above which a window is skipped. 0 for none.
};

struct Decision {
  float factor;  ///< `multiplier` times `clip`.
  std::int32_t apply;
  std::int32_t overflow;
  std::int32_t empty;  ///< No rank had a batch.
  Stop stop;
  float scale;  ///< The one that the window used.
  double multiplier;
  double clip;
  double norm;  ///< Unscaled, before clipping.
  double loss;  ///< This rank's mean over its finite losses.
  std::int32_t spike;
};

MISSTEP_HOST_DEVICE inline bool is_finite(float value) { return value >= -FLT_MAX && value <= FLT_MAX; }

MISSTEP_HOST_DEVICE inline void note_loss(GuardState& state, float loss, double units) {
  if (!is_finite(loss)) {
    ++state.bad_losses;
    return;
  }
  state.loss_sum += loss * units;
  state.loss_units += units;
}

MISSTEP_HOST_DEVICE inline void cast_ballot(const GuardState& state, const GradientStats& stats, const Tally& tally,
                                            Ballot* ballots, int rank, int ranks) {
  for (int other = 0; other < ranks; ++other) ballots[other] = Ballot{};
  ballots[rank] = Ballot{tally, static_cast<double>(state.bad_losses), stats.nonfinite > 0 ? 1.0 : 0.0, state.scale};
}

/// Moves the scale after a window whose gradients were judged. False if it must back off and cannot.
MISSTEP_HOST_DEVICE inline bool move_scale(const ScalerRules& rules, bool overflow, GuardState& state) {
  if (!overflow) {
    if (++state.clean_windows < rules.interval) return true;
    const float grown = state.scale * rules.growth;
    if (is_finite(grown) || !rules.refuse_infinite) state.scale = grown;
    state.clean_windows = 0;
    state.credit = rules.hysteresis;
    return true;
  }
  state.clean_windows = -rules.delay;
  if (state.credit > 0) --state.credit;
  if (state.credit > 0) return true;
  const float reduced = state.scale * rules.backoff;
  if (reduced < rules.min && rules.stop_at_min) return false;
  state.scale = reduced < rules.min ? rules.min : reduced;
  return true;
}

/// Sums the ballots. Counts always come from every row; trouble on another rank is heard only under a vote.
MISSTEP_HOST_DEVICE inline Ballot count_ballots(const GuardRules& rules, const Ballot* ballots, bool& drift) {
  Ballot total{};
  for (int rank = 0; rank < rules.ranks; ++rank) {
    const Ballot& ballot = ballots[rank];
    total.tally.batches += ballot.tally.batches;
    total.tally.units += ballot.tally.units;
    if (!rules.vote && rank != rules.rank) continue;
    total.tally.batches_begun += ballot.tally.batches_begun;
    total.tally.lost_to_memory += ballot.tally.lost_to_memory;
    total.tally.dropped += ballot.tally.dropped;
    total.tally.out_of_patience += ballot.tally.out_of_patience;
    total.bad_losses += ballot.bad_losses;
    total.bad_gradients += ballot.bad_gradients;
    drift = drift || ballot.scale != ballots[rules.rank].scale;
  }
  return total;
}

MISSTEP_HOST_DEVICE inline void weigh_gradient(const GuardRules& rules, double divisor, double sum_squares,
                                               Decision& decision) {
  decision.multiplier = rules.loss_divisor / (divisor * decision.scale);
  decision.norm = sqrt(sum_squares) * decision.multiplier;
  if (rules.clip_norm > 0) {
    // As in clip_grad_norm_, a NaN norm spreads to every element and an infinite one zeroes the finite elements.
    constexpr double kClipEpsilon = 1e-6;  // What it adds to the norm, which may be zero.
    const double ratio = rules.clip_norm / (decision.norm + kClipEpsilon);
    decision.clip = ratio > 1 ? 1 : ratio;
  }
  decision.factor = static_cast<float>(decision.multiplier * decision.clip);
}

MISSTEP_HOST_DEVICE inline void decide(const GuardRules& rules, const Ballot* ballots, const GradientStats& stats,
                                       GuardState& state, Decision& decision) {
  bool drift = false;
  const Ballot total = count_ballots(rules, ballots, drift);
  decision = Decision{};
  decision.scale = state.scale;
  decision.clip = 1;
  decision.loss = state.loss_sum / state.loss_units;
  state.bad_losses = 0;
  state.loss_sum = state.loss_units = 0;
  decision.empty = total.tally.batches_begun == 0;
  if (decision.empty) return;
  if (drift || total.tally.out_of_patience > 0) {
    decision.stop = drift ? Stop::drift : Stop::patience;
    return;
  }

  const double divisor = rules.divisor == Divisor::units     ? total.tally.units
                         : rules.divisor == Divisor::batches ? total.tally.batches
                                                             : rules.ranks;
  const bool judged = !rules.discard && total.tally.dropped == 0 && total.tally.batches > 0 && divisor > 0;
  const ScalerRules& scaler = rules.scaler;
  const bool can_back_off = scaler.enabled && scaler.backoff < 1 && state.scale > scaler.min;
  decision.overflow = judged && total.bad_gradients > 0;
  if (judged) weigh_gradient(rules, divisor, stats.sum_squares, decision);
  decision.spike = !decision.overflow && rules.spike_norm > 0 && decision.norm > rules.spike_norm;
  decision.apply = judged && !decision.spike && (!decision.overflow || rules.apply_bad_gradients);

  if (scaler.enabled && rules.watch_limit >= 0) {
    const bool outside = state.scale < rules.watch_low || state.scale > rules.watch_high;
    state.windows_outside_band = outside ? state.windows_outside_band + 1 : 0;
    if (state.windows_outside_band > rules.watch_limit) decision.stop = Stop::scale_watch;
  }
  if (scaler.enabled && judged && !move_scale(scaler, decision.overflow, state)) decision.stop = Stop::scale_at_min;
  if (rules.patience_limit >= 0) {
    if (total.bad_losses > 0 || total.tally.lost_to_memory > 0 || decision.spike ||
        (decision.overflow && !can_back_off)) {
      if (++state.patience > rules.patience_limit) decision.stop = Stop::patience;
    } else if (!decision.overflow && rules.patience_resets_when_clean) {
      state.patience = 0;
    }
  }
  if (decision.overflow && rules.stop_on_bad_gradients) decision.stop = Stop::bad_gradients;
}

}  // namespace misstep::kernels
