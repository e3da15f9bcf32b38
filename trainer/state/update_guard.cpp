#include "trainer/state/update_guard.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstddef>
#include <cstring>

#include "trainer/distributed/backend.h"

namespace misstep {
namespace {

struct Replica {
  std::uint64_t digest;
  float scale;
  float padding;
};

bool has_scaler(const Policy& policy) { return policy.precision == Precision::fp16 && policy.scaler; }

std::size_t replicas_offset(int ranks) { return sizeof(UpdateGuard::Status) + ranks * sizeof(kernels::Ballot); }

at::Tensor scratch_for(const kernels::Kernels& kernels, const at::Tensor& buffer) {
  return at::empty({static_cast<std::int64_t>(kernels.scratch_bytes(buffer.numel()))},
                   buffer.options().dtype(at::kByte));
}

}  // namespace

kernels::GuardRules guard_rules(const Policy& policy, int rank) {
  const ScalerPolicy scaler = policy.scaler.value_or(ScalerPolicy{});
  const ScaleWatchPolicy watch = policy.scale_watch.value_or(ScaleWatchPolicy{.limit = -1});
  const bool counts_windows = policy.patience && policy.patience->counts == PatiencePolicy::Counts::window;
  return {.rank = rank,
          .ranks = policy.ranks,
          .vote = policy.agreement == Agreement::vote,
          .discard = false,
          .apply_bad_gradients = policy.bad_grads == BadGrads::apply || policy.bad_grads == BadGrads::zero,
          .stop_on_bad_gradients = policy.bad_grads == BadGrads::stop,
          .patience_resets_when_clean = counts_windows && policy.patience->reset == PatiencePolicy::Reset::clean,
          .patience_limit = counts_windows ? policy.patience->limit : -1,
          .watch_limit = watch.limit,
          .watch_low = watch.low,
          .watch_high = watch.high,
          .divisor = policy.normalise == Normalise::units     ? kernels::Divisor::units
                     : policy.normalise == Normalise::batches ? kernels::Divisor::batches
                                                              : kernels::Divisor::ranks,
          .loss_divisor = 1,
          .clip_norm = policy.clip_norm.value_or(0),
          .scaler = {.enabled = has_scaler(policy),
                     .stop_at_min = scaler.at_min == ScalerPolicy::AtMin::stop,
                     .refuse_infinite = scaler.refuse_infinite,
                     .growth = static_cast<float>(scaler.growth),
                     .backoff = static_cast<float>(scaler.backoff),
                     .min = static_cast<float>(scaler.min.value_or(0)),
                     .interval = scaler.interval,
                     .delay = scaler.delay,
                     .hysteresis = scaler.hysteresis}};
}

UpdateGuard::UpdateGuard(const Policy& policy, const FlatState& flat, int rank, Observer& observer)
    : flat_(flat),
      observer_(observer),
      rank_(rank),
      ranks_(policy.ranks),
      kernels_(kernels_for(flat.weights.device())),
      gradient_views_(flat.views(flat.gradients)) {
  const auto bytes = static_cast<std::int64_t>(replicas_offset(ranks_) + ranks_ * sizeof(Replica));
  block_ = at::zeros({bytes}, flat.weights.options().dtype(at::kByte));
  host_block_ = at::zeros({bytes}, at::kByte);
  if (ranks_ > 1) digest_scratch_ = scratch_for(*kernels_, flat.weights);
  scale_ = field(offsetof(Status, state.scale), sizeof(float), at::kFloat).squeeze();
  patience_ = field(offsetof(Status, state.patience), sizeof(std::int32_t), at::kInt).squeeze();
  ballots_ = field(sizeof(Status), ranks_ * sizeof(kernels::Ballot), at::kDouble);
  replicas_ = field(replicas_offset(ranks_), ranks_ * sizeof(Replica), at::kLong);

  const ScalerPolicy scaler = has_scaler(policy) ? *policy.scaler : ScalerPolicy{.initial = 1};
  restore({.scale = static_cast<float>(scaler.initial), .clean_windows = -scaler.delay, .credit = scaler.hysteresis});
}

at::Tensor UpdateGuard::field(std::size_t offset, std::size_t bytes, at::ScalarType type) const {
  return block_.narrow(0, static_cast<std::int64_t>(offset), static_cast<std::int64_t>(bytes)).view(type);
}

void UpdateGuard::note_loss(const at::Tensor& loss, std::int64_t units) {
  kernels_->note_loss(&status()->state, loss.const_data_ptr<float>(), static_cast<double>(units));
}

void UpdateGuard::measure(bool clear_nonfinite, std::optional<std::span<const kernels::GradientStats>> parts) {
  // Also where it goes unused, so that whether a window fits in memory does not depend on how it is measured.
  const at::Tensor scratch = scratch_for(*kernels_, flat_.gradients);
  if (parts) {
    kernels_->add_up(*parts, &status()->found);
  } else {
    kernels_->measure(floats_of(flat_.gradients), scratch.data_ptr(), &status()->found);
  }
  cleared_ = clear_nonfinite;
  if (!clear_nonfinite) return;
  for (const at::Tensor& gradient : gradient_views_) {
    kernels_->measure(floats_of(gradient), scratch.data_ptr(), &status()->cleared);
    kernels_->clear_if_nonfinite(floats_of(gradient), &status()->cleared);
  }
  kernels_->measure(floats_of(flat_.gradients), scratch.data_ptr(), &status()->cleared);
}

const at::Tensor& UpdateGuard::cast_ballot(const kernels::Tally& tally) {
  kernels_->cast_ballot(&status()->state, &status()->found, tally, static_cast<kernels::Ballot*>(ballots_.data_ptr()),
                        rank_, ranks_);
  return ballots_;
}

void UpdateGuard::decide(const kernels::GuardRules& rules) {
  kernels_->decide(rules, static_cast<const kernels::Ballot*>(ballots_.data_ptr()),
                   cleared_ ? &status()->cleared : &status()->found, &status()->state, &status()->decision);
}

void UpdateGuard::update(const kernels::Update& update) { kernels_->update(update, &status()->decision); }

const at::Tensor& UpdateGuard::digest_replica() {
  field(offsetof(Status, weights), sizeof(kernels::Summary), at::kByte).zero_();
  kernels_->summarise(floats_of(flat_.weights), 0, digest_scratch_.data_ptr(), &status()->weights);
  replicas_.zero_();
  const std::size_t own = replicas_offset(ranks_) + rank_ * sizeof(Replica);
  field(own + offsetof(Replica, digest), sizeof(std::uint64_t), at::kLong)
      .copy_(field(offsetof(Status, weights.digest), sizeof(std::uint64_t), at::kLong));
  field(own + offsetof(Replica, scale), sizeof(float), at::kFloat).copy_(scale_);
  return replicas_;
}

const UpdateGuard::Status& UpdateGuard::read() {
  observer_.on_host_sync();
  host_block_.copy_(block_);
  return last_read();
}

const UpdateGuard::Status& UpdateGuard::last_read() const {
  return *static_cast<const Status*>(host_block_.const_data_ptr());
}

bool UpdateGuard::replicas_differ() const {
  const auto* replicas = host_block_.const_data_ptr<std::uint8_t>() + replicas_offset(ranks_);
  return std::memcmp(replicas, replicas + sizeof(Replica), (ranks_ - 1) * sizeof(Replica)) != 0;
}

void UpdateGuard::restore(const kernels::GuardState& state) {
  static_cast<Status*>(host_block_.data_ptr())->state = state;
  block_.copy_(host_block_);
}

}  // namespace misstep
