#pragma once

// Runs kernels on ordinary vectors, on whichever back end a test is given.

#include <memory_resource>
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

/// Copies arguments to the device and results back, and throws if a kernel wrote outside a buffer.
class Runner {
 public:
  explicit Runner(std::unique_ptr<Kernels> kernels, std::pmr::memory_resource* memory = std::pmr::new_delete_resource(),
                  void (*wait)() = nullptr);

  /// Buffers will start this many floats past an aligned address.
  void misalign(std::size_t floats) { misalignment_ = floats; }

  [[nodiscard]] GradientStats measure(const Floats& values) const;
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
  void wait() const;

  std::unique_ptr<Kernels> kernels_;
  std::pmr::memory_resource* memory_;
  void (*wait_)();
  std::size_t misalignment_ = 0;
};

}  // namespace misstep::kernels::testing
