#pragma once

// Runs kernels on ordinary vectors, on whichever back end a test is given.

#include <cstring>
#include <new>
#include <utility>
#include <vector>

#include "trainer/kernels/kernels.h"

namespace misstep::kernels::testing {

using Floats = std::vector<float>;

/// The buffers of an `Update`. An empty vector is passed as null.
struct State {
  Floats weights;
  Floats gradients;
  Floats first_moment;
  Floats second_moment;
  Floats ema;
};

/// The memory that kernels work on, and the wait for them. By default, the host's.
struct Device {
  static constexpr std::align_val_t kAlignment{256};
  void* (*allocate)(std::size_t bytes) = [](std::size_t bytes) { return operator new(bytes, kAlignment); };
  void (*release)(void* pointer) = [](void* pointer) { operator delete(pointer, kAlignment); };
  void (*copy)(void* to, const void* from, std::size_t bytes) = [](void* to, const void* from, std::size_t bytes) {
    std::memcpy(to, from, bytes);
  };
  void (*wait)() = [] {};
};

/// Copies arguments to the device and results back, and throws if a kernel wrote outside a buffer.
class Runner {
 public:
  explicit Runner(std::unique_ptr<FusedKernels> kernels, const Device& device = {})
      : kernels_(std::move(kernels)), device_(device) {}

  /// Buffers will start this many floats past an aligned address.
  void misalign(std::size_t floats) { misalignment_ = floats; }

  [[nodiscard]] GradientStats measure(const Floats& values) const;
  /// The new sum, and what its parts add up to.
  [[nodiscard]] std::pair<Floats, GradientStats> accumulate(const Floats& gradient, Store store,
                                                            const Floats& sum) const;
  [[nodiscard]] Floats clear_if_nonfinite(const Floats& values, const GradientStats& stats) const;
  /// Takes the buffers from `state` and the rest from `settings`.
  [[nodiscard]] State update(const State& state, Update settings, const Decision& decision) const;
  [[nodiscard]] Summary summarise(const Floats& values, std::size_t position = 0, const Summary& so_far = {}) const;

  void note_loss(GuardState& state, float loss, double units) const;
  void cast_ballot(const GuardState& state, const GradientStats& stats, const Tally& tally,
                   std::vector<Ballot>& ballots, int rank) const;
  Decision decide(const GuardRules& rules, const std::vector<Ballot>& ballots, const GradientStats& stats,
                  GuardState& state) const;

 private:
  std::unique_ptr<FusedKernels> kernels_;
  Device device_;
  std::size_t misalignment_ = 0;
};

}  // namespace misstep::kernels::testing
