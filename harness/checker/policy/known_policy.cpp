#include "harness/checker/policy/known_policy.h"

#include "harness/checker/policy/clean_run.h"

namespace misstep::checker {

KnownPolicy known_policy(const Scenario& scenario, const CleanRun* clean, std::int64_t optimizer) {
  KnownPolicy known{scenario, scenario.trainer, clean == nullptr, has_scaler(scenario.trainer)};
  if (clean == nullptr) return known;
  Policy& values = known.values;
  known.scaled = clean->has_scaler;
  if (known.scaled) values.precision = Precision::fp16;
  values.ranks = clean->ranks;
  values.accumulation = clean->of(optimizer).usual_size;
  if (values.scaler && !known.declares("scaler.min")) values.scaler->min.reset();
  if (!known.declares("patience")) values.patience.reset();
  if (!known.declares("scale_watch")) values.scale_watch.reset();
  if (!known.declares("replica_check")) values.replica_check.reset();
  if (!known.declares("checkpoint")) values.checkpoint.reset();
  if (!known.declares("ema")) values.ema.reset();
  if (!known.declares("bad_grads")) values.bad_grads = BadGrads::skip;
  return known;
}

}  // namespace misstep::checker
