// The run and its windows. A batch's steps are in trainer_batch.cpp, saves in trainer_checkpoint.cpp, and
// evaluations in trainer_evaluation.cpp.

#include "trainer/trainer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <stdexcept>
#include <string>
#include <typeinfo>
#include <utility>

#include "trainer/diagnose/replay.h"
#include "trainer/schedule.h"

namespace misstep {
namespace {

Observer silent_observer;

TrainerOptions checked(TrainerOptions options, const Policy& policy) {
  const int ranks = options.communicator != nullptr ? options.communicator->size() : 1;
  if (ranks != policy.ranks) {
    throw std::invalid_argument("the policy has " + std::to_string(policy.ranks) + " ranks and the communicator " +
                                std::to_string(ranks));
  }
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
  };
  require(policy.clip_norm.value_or(1) > 0, "clip_norm must be positive; leave it unset for no clipping");
  require(policy.replica_check.value_or(1) > 0, "replica_check must be at least 1");
  require(!policy.checkpoint || (policy.checkpoint->every > 0 && policy.checkpoint->keep > 0),
          "checkpoint.every and checkpoint.keep must be at least 1");
  require(!policy.spike || (policy.spike->factor > 1 && policy.spike->windows > 0),
          "spike.factor must be above 1, and spike.windows at least 1");
  require(!policy.early_stop || options.validation != nullptr, "early_stop needs TrainerOptions::validation");
  require(!policy.early_stop || policy.early_stop->every.value_or(1) > 0, "early_stop.every must be at least 1");
  if (ranks == 1) options.communicator = nullptr;
  return options;
}

}  // namespace

std::string_view name_of(StopReason reason) {
  switch (reason) {
    case StopReason::none:
      break;
    case StopReason::patience:
      return "patience";
    case StopReason::bad_gradients:
      return "bad_grads";
    case StopReason::scale_at_min:
      return "scale_at_min";
    case StopReason::scale_watch:
      return "scale_watch";
    case StopReason::drift:
      return "drift";
    case StopReason::early_stop:
      return "early_stop";
    case StopReason::requested:
      return "requested";
  }
  return "";
}

Trainer::Trainer(const Policy& policy, Model model, DataSource& data, TrainerOptions options)
    : policy_(policy),
      model_(std::move(model)),
      data_(data),
      options_(checked(std::move(options), policy)),
      observer_(options_.observer != nullptr ? *options_.observer : silent_observer),
      timetable_(policy, data.size(), options_.batch_size, options_.epochs),
      sampler_(data.size(), options_.batch_size, policy.ranks, options_.shuffle),
      flat_(model_.parameters, policy_),
      buckets_(model_.parameters, flat_, options_.communicator, observer_, options_.bucket_bytes),
      guard_(policy_, flat_, rank(), observer_),
      buffers_before_window_(model_.buffers),
      buffers_before_pass_(model_.buffers),
      buffers_before_recompute_(policy.activation_checkpointing ? BufferSnapshot(model_.buffers) : BufferSnapshot()),
      forward_pass_(policy_, observer_, &buffers_before_recompute_),
      watch_(options_.watch_folder, policy_, model_, rank(), observer_) {
  if (options_.communicator != nullptr && policy_.checkpoint) {
    rank_states_.emplace(model_.buffers, *options_.communicator, flat_.weights.device());
  }
  if (options_.communicator != nullptr && (options_.validation != nullptr || options_.stop_request != nullptr))
    shared_pair_ = at::zeros({2}, flat_.weights.options().dtype(at::kDouble));
}

StopReason Trainer::run() {
  const c10::DeviceGuard on_device(flat_.weights.device());
  replay_if_asked(model_);
  if (options_.communicator != nullptr) {
    options_.communicator->broadcast(flat_.weights, "initial weights")();
    if (flat_.ema.defined() && progress_.window == 0) flat_.ema.copy_(flat_.weights);
  }
  if (options_.fused_accumulation.value_or(options_.observer == nullptr && typeid(*this) == typeid(Trainer))) {
    buckets_.sum().fuse();
  }
  observer_.on_start();
  StopReason stop = StopReason::none;
  while (stop == StopReason::none && progress_.batch < timetable_.batches()) stop = run_window();
  buckets_.sum().settle(0, model_.parameters.size());
  return stop;
}

StopReason Trainer::run_window() {
  window_ = timetable_.window_from(progress_.batch);
  tally_ = {};
  bad_losses_seen_ = 0;
  buckets_.open_window(progress_.window);
  buffers_before_window_.save();
  for (; progress_.batch < window_.end && tally_.out_of_patience == 0; ++progress_.batch) run_batch(progress_.batch);
  return close_window();
}

StopReason Trainer::close_window() {
  buckets_.sum().settle(0, model_.parameters.size());
  exchange_gradients();
  try {
    observer_.on_gradients_final();
    measure_gradients();
  } catch (const c10::OutOfMemoryError&) {
    if (policy_.oom == Oom::stop) throw;
    tally_.dropped = tally_.lost_to_memory = 1;
  }
  vote();
  if (watch_.on()) watch_.inspect(progress_.window, guard_.read(), tally_.lost_to_memory == 0, buffers_before_window_);
  guard_.decide(rules());
  const double lr = learning_rate();
  update(lr);

  const auto is_due = [&](std::int64_t every) { return (progress_.window + 1) % every == 0; };
  const bool is_asked_to_stop = agree_to_stop();
  const bool evaluates = evaluation_is_due();
  const bool saves = policy_.checkpoint && (is_due(policy_.checkpoint->every) || is_asked_to_stop);
  const bool compares = options_.communicator != nullptr && policy_.replica_check &&
                        (saves || evaluates || is_due(*policy_.replica_check) || window_.end == timetable_.batches());
  if (compares) {
    options_.communicator->all_reduce(guard_.digest_replica(),
                                      "replica check after window " + std::to_string(progress_.window))();
  }

  // The window's one wait for the device. Everything above was only queued.
  const kernels::Decision decision = guard_.read().decision;
  const bool applied = decision.apply != 0;
  progress_.updates += decision.apply;
  if (!window_.discard && decision.empty == 0) advance_schedule(applied);
  if (applied && policy_.spike && decision.overflow == 0) record_.add_norm(decision.norm, *policy_.spike);
  if (!applied) restore_buffers(buffers_before_window_);
  const WindowResult result{.index = progress_.window++,
                            .epoch = timetable_.epoch_of(window_.end - 1),
                            .applied = applied,
                            .loss = decision.loss,
                            .gradient_norm = decision.norm,
                            .scale = decision.scale,
                            .lr = lr,
                            .multiplier = decision.multiplier,
                            .clip = decision.clip,
                            .spike = decision.spike != 0};
  watch_.end_window(result);
  observer_.on_window_end(result);

  if (decision.stop != StopReason::none) return decision.stop;
  if (compares && guard_.replicas_differ()) return StopReason::drift;
  const bool improved = evaluates && evaluate();
  if (evaluates && !improved && policy_.early_stop && record_.evaluations_since_best >= policy_.early_stop->patience)
    return StopReason::early_stop;
  // The best comes with a regular checkpoint, so that no resume goes back behind it and saves a worse one as the best.
  if (saves || (improved && policy_.checkpoint)) {
    if (rank_states_) rank_states_->gather(guard_.last_read().state, progress_);
    if (rank() == 0 && improved) save_best();
    if (rank() == 0) save_checkpoint();
  }
  return is_asked_to_stop && progress_.batch < timetable_.batches() ? StopReason::requested : StopReason::none;
}

bool Trainer::agree_to_stop() {
  if (options_.stop_request == nullptr) return false;
  const double own = *options_.stop_request ? 1 : 0;
  return sum_over_ranks({own, 0}, "request to stop after window " + std::to_string(progress_.window))[0] > 0;
}

std::array<double, 2> Trainer::sum_over_ranks(std::array<double, 2> own, const std::string& purpose) {
  if (options_.communicator == nullptr) return own;
  const at::Tensor host = at::from_blob(own.data(), {2}, at::kDouble);
  options_.communicator->all_reduce(shared_pair_.copy_(host), purpose)();
  observer_.on_host_sync();
  host.copy_(shared_pair_);
  return own;
}

void Trainer::exchange_gradients() {
  if (policy_.agreement == Agreement::vote) buckets_.send_rest();
  buckets_.wait();
  // Without a vote, only the last backward pass reduces. A rank that missed it has nothing that it could apply.
  if (!buckets_.all_sent()) tally_.dropped = 1;
}

void Trainer::measure_gradients() {
  guard_.measure(policy_.bad_grads == BadGrads::zero, buckets_.sum().measured_parts());
}

void Trainer::vote() {
  const at::Tensor& ballots = guard_.cast_ballot(tally_);
  if (options_.communicator == nullptr) return;
  const std::string window = std::to_string(progress_.window);
  if (policy_.agreement == Agreement::vote) {
    options_.communicator->all_reduce(ballots, "vote on window " + window)();
  } else if (buckets_.all_sent() && policy_.normalise != Normalise::fixed) {
    options_.communicator->all_reduce(ballots, "counts of window " + window)();
  }
}

double Trainer::nominal_units() const {
  return static_cast<double>(policy_.accumulation * options_.batch_size) * data_.typical_units();
}

kernels::GuardRules Trainer::rules() {
  kernels::GuardRules rules = guard_rules(policy_, rank());
  rules.discard = window_.discard;
  if (policy_.spike) rules.spike_norm = record_.spike_norm(*policy_.spike);
  if (policy_.normalise == Normalise::units) rules.loss_divisor = nominal_units();
  if (policy_.normalise == Normalise::batches) rules.loss_divisor = static_cast<double>(policy_.accumulation);
  return rules;
}

std::int64_t Trainer::schedule_position() const {
  const bool by_epoch = policy_.schedule.every == SchedulePolicy::Every::epoch;
  return by_epoch ? timetable_.epoch_of(window_.end - 1) : progress_.schedule_step;
}

double Trainer::learning_rate() const {
  const bool by_epoch = policy_.schedule.every == SchedulePolicy::Every::epoch;
  return policy_.optimizer.lr *
         schedule_factor(policy_.schedule, schedule_position(), by_epoch ? timetable_.epochs() : timetable_.updates());
}

void Trainer::update(double lr) {
  kernels::Update step = flat_.update(lr, progress_.updates + 1);
  step.keeps_gradients = buckets_.sum().is_fused();
  guard_.update(step);
  if (step.keeps_gradients) buckets_.sum().clear();
}

void Trainer::advance_schedule(bool applied) {
  if (applied || policy_.on_skip.schedule == OnSkipPolicy::Schedule::advance) ++progress_.schedule_step;
}

void Trainer::restore_buffers(const BufferSnapshot& snapshot) {
  if (policy_.on_skip.buffers == OnSkipPolicy::Buffers::restore) snapshot.restore();
}

}  // namespace misstep
