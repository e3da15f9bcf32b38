#pragma once

#include "trainer/kernels/guard.h"
#include "trainer/kernels/kernels.h"
#include "trainer/kernels/reduction_arithmetic.h"

namespace misstep::kernels {

/// The scalar steps of a back end whose device memory is the host's, and a plain loop to accumulate.
class HostKernels : public FusedKernels {
 public:
  [[nodiscard]] std::size_t part_count(std::size_t /*count*/) const override { return 1; }

  void accumulate(std::span<const float> gradient, Store store, float* sum, GradientStats* parts) const override {
    *parts = {};
    for (const float value : gradient) accumulate_element(*parts, value, store, *sum++);
  }

  void add_up(std::span<const GradientStats> parts, GradientStats* stats) const final {
    *stats = {};
    for (const GradientStats& part : parts) add_stats(*stats, part);
  }

  void note_loss(GuardState* state, const float* loss, double units) const final {
    kernels::note_loss(*state, *loss, units);
  }

  void cast_ballot(const GuardState* state, const GradientStats* stats, const Tally& tally, Ballot* ballots, int rank,
                   int ranks) const final {
    kernels::cast_ballot(*state, *stats, tally, ballots, rank, ranks);
  }

  void decide(const GuardRules& rules, const Ballot* ballots, const GradientStats* stats, GuardState* state,
              Decision* decision) const final {
    kernels::decide(rules, ballots, *stats, *state, *decision);
  }
};

}  // namespace misstep::kernels
