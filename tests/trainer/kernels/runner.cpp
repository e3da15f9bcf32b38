#include "tests/trainer/kernels/runner.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>

namespace misstep::kernels::testing {
namespace {

/// A copy in device memory between two fences. As floats the fences are NaNs, so a stray read spoils the result.
template <class Value>
class Fenced {
 public:
  Fenced(const std::vector<Value>& values, std::pmr::memory_resource* memory, std::size_t misalignment = 0)
      : memory_(memory),
        count_(values.size()),
        begin_(kFenceBytes + misalignment * sizeof(Value)),
        end_(begin_ + count_ * sizeof(Value)),
        bytes_(static_cast<unsigned char*>(memory->allocate(end_ + kFenceBytes, kFenceBytes))) {
    std::memset(bytes_, kFence, end_ + kFenceBytes);
    std::ranges::copy(values, data());
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { memory_->deallocate(bytes_, end_ + kFenceBytes, kFenceBytes); }

  [[nodiscard]] Value* data() const { return count_ == 0 ? nullptr : reinterpret_cast<Value*>(bytes_ + begin_); }
  [[nodiscard]] std::span<Value> span() const { return {data(), count_}; }

  void check_fences() const {
    const auto intact = [](unsigned char byte) { return byte == kFence; };
    if (!std::all_of(bytes_, bytes_ + begin_, intact) ||
        !std::all_of(bytes_ + end_, bytes_ + end_ + kFenceBytes, intact)) {
      throw std::logic_error("a kernel wrote outside its buffer");
    }
  }

  [[nodiscard]] std::vector<Value> read() const {
    check_fences();
    return {data(), data() + count_};
  }

 private:
  static constexpr std::size_t kFenceBytes = 256;
  static constexpr unsigned char kFence = 0xff;

  std::pmr::memory_resource* memory_;
  std::size_t count_;
  std::size_t begin_;
  std::size_t end_;
  unsigned char* bytes_;
};

template <class Value>
Fenced<Value> single(const Value& value, std::pmr::memory_resource* memory) {
  return {std::vector<Value>{value}, memory};
}

Fenced<unsigned char> dirty_scratch(std::size_t bytes, std::pmr::memory_resource* memory) {
  return {std::vector<unsigned char>(bytes, 0x7f), memory};
}

}  // namespace

Runner::Runner(std::unique_ptr<Kernels> kernels, std::pmr::memory_resource* memory, void (*wait)())
    : kernels_(std::move(kernels)), memory_(memory), wait_(wait) {}

void Runner::wait() const {
  if (wait_ != nullptr) wait_();
}

GradientStats Runner::measure(const Floats& values) const {
  const Fenced input(values, memory_, misalignment_);
  const auto scratch = dirty_scratch(kernels_->scratch_bytes(values.size()), memory_);
  const auto stats = single(GradientStats{.sum_squares = -1, .nonfinite = -1}, memory_);
  kernels_->measure(input.span(), scratch.data(), stats.data());
  wait();
  scratch.check_fences();
  return stats.read().front();
}

Floats Runner::clear_if_nonfinite(const Floats& values, const GradientStats& stats) const {
  const Fenced gradients(values, memory_, misalignment_);
  const auto device_stats = single(stats, memory_);
  kernels_->clear_if_nonfinite(gradients.span(), device_stats.data());
  wait();
  return gradients.read();
}

State Runner::update(const State& state, Update settings, const Decision& decision) const {
  const Fenced weights(state.weights, memory_, misalignment_);
  const Fenced gradients(state.gradients, memory_, 2 * misalignment_);
  const Fenced first_moment(state.first_moment, memory_, 3 * misalignment_);
  const Fenced second_moment(state.second_moment, memory_, 4 * misalignment_);
  const Fenced ema(state.ema, memory_, 5 * misalignment_);
  const auto device_decision = single(decision, memory_);
  settings.weights = weights.data();
  settings.gradients = gradients.data();
  settings.first_moment = first_moment.data();
  settings.second_moment = second_moment.data();
  settings.ema = ema.data();
  kernels_->update(settings, device_decision.data());
  wait();
  return {weights.read(), gradients.read(), first_moment.read(), second_moment.read(), ema.read()};
}

Summary Runner::summarise(const Floats& values, std::size_t position, const Summary& so_far) const {
  const Fenced input(values, memory_, misalignment_);
  const auto scratch = dirty_scratch(kernels_->scratch_bytes(values.size()), memory_);
  const auto summary = single(so_far, memory_);
  kernels_->summarise(input.span(), position, scratch.data(), summary.data());
  wait();
  scratch.check_fences();
  return summary.read().front();
}

void Runner::note_loss(GuardState& state, float loss, double units) const {
  const auto device_state = single(state, memory_);
  const auto device_loss = single(loss, memory_);
  kernels_->note_loss(device_state.data(), device_loss.data(), units);
  wait();
  state = device_state.read().front();
}

void Runner::cast_ballot(const GuardState& state, const GradientStats& stats, const Tally& tally,
                         std::vector<Ballot>& ballots, int rank) const {
  const auto device_state = single(state, memory_);
  const auto device_stats = single(stats, memory_);
  const Fenced device_ballots(ballots, memory_);
  kernels_->cast_ballot(device_state.data(), device_stats.data(), tally, device_ballots.data(), rank,
                        static_cast<int>(ballots.size()));
  wait();
  ballots = device_ballots.read();
}

Decision Runner::decide(const GuardRules& rules, const std::vector<Ballot>& ballots, const GradientStats& stats,
                        GuardState& state) const {
  const Fenced device_ballots(ballots, memory_);
  const auto device_stats = single(stats, memory_);
  const auto device_state = single(state, memory_);
  const auto decision = single(Decision{}, memory_);
  kernels_->decide(rules, device_ballots.data(), device_stats.data(), device_state.data(), decision.data());
  wait();
  state = device_state.read().front();
  return decision.read().front();
}

}  // namespace misstep::kernels::testing
