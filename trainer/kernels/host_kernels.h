#pragma once

#include "trainer/kernels/guard.h"
#include "trainer/kernels/kernels.h"

namespace misstep::kernels {

/// The scalar steps of a back end whose device memory is the host's.
class HostKernels : public Kernels {
 public:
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
