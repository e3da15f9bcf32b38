#include "trainer/timetable.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "trainer/random.h"

namespace misstep {

Timetable::Timetable(const Policy& policy, std::int64_t samples, std::int64_t batch_size, std::int64_t epochs)
    : accumulation_(policy.accumulation), tail_(policy.tail), epochs_(epochs) {
  if (policy.accumulation < 1 || policy.ranks < 1 || batch_size < 1 || epochs < 1) {
    throw std::invalid_argument("accumulation, ranks, batch_size and epochs must each be at least 1");
  }
  if (samples < policy.ranks) throw std::invalid_argument("the data has fewer samples than there are ranks");
  batches_per_epoch_ = (samples / policy.ranks + batch_size - 1) / batch_size;
}

std::int64_t Timetable::updates() const {
  if (tail_ == Tail::span) return batches() / accumulation_;
  const std::int64_t round_up = tail_ == Tail::step ? accumulation_ - 1 : 0;
  return (batches_per_epoch_ + round_up) / accumulation_ * epochs_;
}

Window Timetable::window_from(std::int64_t first) const {
  const std::int64_t epoch_end = (epoch_of(first) + 1) * batches_per_epoch_;
  std::int64_t end = first + accumulation_;
  if (end > epoch_end) {
    if (tail_ == Tail::step || tail_ == Tail::drop) return {first, epoch_end, tail_ == Tail::drop};
    // A leaking loop counts within the epoch, so it steps only when a later epoch has filled a window of its own.
    if (tail_ == Tail::leak) end = accumulation_ <= batches_per_epoch_ ? epoch_end + accumulation_ : batches() + 1;
  }
  return {first, std::min(end, batches()), end > batches()};
}

Sampler::Sampler(std::int64_t samples, std::int64_t batch_size, int ranks, bool shuffle)
    : batch_size_(batch_size), ranks_(ranks), shuffle_(shuffle), order_(samples) {}

std::vector<std::int64_t> Sampler::deal(std::uint64_t seed, std::int64_t epoch, std::int64_t batch_in_epoch, int rank) {
  if (std::exchange(epoch_, epoch) != epoch) {
    std::iota(order_.begin(), order_.end(), 0);
    Random random(seed, Stream::order, epoch);
    for (std::int64_t left = std::ssize(order_); shuffle_ && left > 1; --left) {
      std::swap(order_[left - 1], order_[random.below(left)]);
    }
  }
  const std::int64_t first = batch_in_epoch * batch_size_;
  const std::int64_t end = std::min(first + batch_size_, std::ssize(order_) / ranks_);
  std::vector<std::int64_t> samples;
  for (std::int64_t place = first; place < end; ++place) samples.push_back(order_[place * ranks_ + rank]);
  return samples;
}

}  // namespace misstep
