#include "tests/trainer/kernels/runner.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <tuple>

namespace misstep::kernels::testing {
namespace {

/// A copy in device memory between two fences. As floats the fences are NaNs, so a stray read spoils the result.
template <class Value>
class Fenced {
 public:
  Fenced(const std::vector<Value>& values, const Device& device, std::size_t misalignment = 0)
      : device_(device),
        count_(values.size()),
        begin_(kFenceBytes + misalignment * sizeof(Value)),
        end_(begin_ + count_ * sizeof(Value)),
        bytes_(static_cast<unsigned char*>(device.allocate(end_ + kFenceBytes))) {
    std::vector<unsigned char> staged(end_ + kFenceBytes, kFence);
    std::ranges::copy(values, reinterpret_cast<Value*>(&staged[begin_]));
    device_.copy(bytes_, staged.data(), staged.size());
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { device_.release(bytes_); }

  [[nodiscard]] Value* data() const { return count_ == 0 ? nullptr : reinterpret_cast<Value*>(bytes_ + begin_); }
  [[nodiscard]] std::span<Value> span() const { return {data(), count_}; }

  void check_fences() const { std::ignore = read(); }

  [[nodiscard]] std::vector<Value> read() const {
    std::vector<unsigned char> staged(end_ + kFenceBytes);
    device_.copy(staged.data(), bytes_, staged.size());
    const auto intact = [](unsigned char byte) { return byte == kFence; };
    if (!std::ranges::all_of(std::span(staged).first(begin_), intact) ||
        !std::ranges::all_of(std::span(staged).last(kFenceBytes), intact)) {
      throw std::logic_error("a kernel wrote outside its buffer");
    }
    const auto* values = reinterpret_cast<const Value*>(&staged[begin_]);
    return {values, values + count_};
  }

 private:
  static constexpr std::size_t kFenceBytes = 256;
  static constexpr unsigned char kFence = 0xff;

  const Device& device_;
  std::size_t count_;
  std::size_t begin_;
  std::size_t end_;
  unsigned char* bytes_;
};

template <class Value>
Fenced<Value> single(const Value& value, const Device& device) {
  return {std::vector<Value>{value}, device};
}

Fenced<unsigned char> dirty_scratch(std::size_t bytes, const Device& device) {
  return {std::vector<unsigned char>(bytes, 0x7f), device};
}

}  // namespace

GradientStats Runner::measure(const Floats& values) const {
  const Fenced input(values, device_, misalignment_);
  const auto scratch = dirty_scratch(kernels_->scratch_bytes(values.size()), device_);
  const auto stats = single(GradientStats{.sum_squares = -1, .nonfinite = -1}, device_);
  kernels_->measure(input.span(), scratch.data(), stats.data());
  device_.wait();
  scratch.check_fences();
  return stats.read().front();
}

std::pair<Floats, GradientStats> Runner::accumulate(const Floats& gradient, Store store, const Floats& sum) const {
  constexpr GradientStats kDirty{.sum_squares = -1, .nonfinite = -1};
  const Fenced input(gradient, device_, misalignment_);
  const Fenced total(sum, device_, 2 * misalignment_);
  const Fenced parts(std::vector(kernels_->part_count(gradient.size()), kDirty), device_);
  const auto stats = single(kDirty, device_);
  kernels_->accumulate(input.span(), store, total.data(), parts.data());
  kernels_->add_up(parts.span(), stats.data());
  device_.wait();
  parts.check_fences();
  return {total.read(), stats.read().front()};
}

Floats Runner::clear_if_nonfinite(const Floats& values, const GradientStats& stats) const {
  const Fenced gradients(values, device_, misalignment_);
  const auto device_stats = single(stats, device_);
  kernels_->clear_if_nonfinite(gradients.span(), device_stats.data());
  device_.wait();
  return gradients.read();
}

State Runner::update(const State& state, Update settings, const Decision& decision) const {
  const Fenced weights(state.weights, device_, misalignment_);
  const Fenced gradients(state.gradients, device_, 2 * misalignment_);
  const Fenced first_moment(state.first_moment, device_, 3 * misalignment_);
  const Fenced second_moment(state.second_moment, device_, 4 * misalignment_);
  const Fenced ema(state.ema, device_, 5 * misalignment_);
  const auto device_decision = single(decision, device_);
  settings.weights = weights.data();
  settings.gradients = gradients.data();
  settings.first_moment = first_moment.data();
  settings.second_moment = second_moment.data();
  settings.ema = ema.data();
  kernels_->update(settings, device_decision.data());
  device_.wait();
  return {weights.read(), gradients.read(), first_moment.read(), second_moment.read(), ema.read()};
}

Summary Runner::summarise(const Floats& values, std::size_t position, const Summary& so_far) const {
  const Fenced input(values, device_, misalignment_);
  const auto scratch = dirty_scratch(kernels_->scratch_bytes(values.size()), device_);
  const auto summary = single(so_far, device_);
  kernels_->summarise(input.span(), position, scratch.data(), summary.data());
  device_.wait();
  scratch.check_fences();
  return summary.read().front();
}

void Runner::note_loss(GuardState& state, float loss, double units) const {
  const auto device_state = single(state, device_);
  const auto device_loss = single(loss, device_);
  kernels_->note_loss(device_state.data(), device_loss.data(), units);
  device_.wait();
  state = device_state.read().front();
}

void Runner::cast_ballot(const GuardState& state, const GradientStats& stats, const Tally& tally,
                         std::vector<Ballot>& ballots, int rank) const {
  const auto device_state = single(state, device_);
  const auto device_stats = single(stats, device_);
  const Fenced device_ballots(ballots, device_);
  kernels_->cast_ballot(device_state.data(), device_stats.data(), tally, device_ballots.data(), rank,
                        static_cast<int>(ballots.size()));
  device_.wait();
  ballots = device_ballots.read();
}

Decision Runner::decide(const GuardRules& rules, const std::vector<Ballot>& ballots, const GradientStats& stats,
                        GuardState& state) const {
  const Fenced device_ballots(ballots, device_);
  const auto device_stats = single(stats, device_);
  const auto device_state = single(state, device_);
  const auto decision = single(Decision{}, device_);
  kernels_->decide(rules, device_ballots.data(), device_stats.data(), device_state.data(), decision.data());
  device_.wait();
  state = device_state.read().front();
  return decision.read().front();
}

}  // namespace misstep::kernels::testing
