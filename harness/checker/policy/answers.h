#pragma once

// How a loop answered trouble, in the policy's terms. A declared key is compared with these, and any other inferred.

#include <optional>
#include <vector>

#include "harness/checker/policy/clean_run.h"

namespace misstep::checker {

/// The values of each key that would explain what a rank did in a window. A list is empty if the question never arose,
/// or if no value does.
struct Answers {
  struct ToBadLoss {
    const BatchRecord* batch = nullptr;
    std::vector<BadLoss> fits;
    bool entered = false;  ///< Its gradient was in the one that the optimizer was called with.
  };

  std::vector<ToBadLoss> bad_losses;
  std::vector<BadGrads> bad_grads;
  std::vector<Oom> oom;
  std::optional<OnSkipPolicy::Buffers> buffers;
};

/// Whether any rank's batch gave a gradient that was not finite.
bool has_bad_pass(const Window& window);

/// Whether the gradient that the window summed for this optimizer was not finite, whatever the loop then did about it.
bool summed_bad_gradient(const RankWindow& rank);

/// `buffers_move`: an earlier window changed them, so leaving them alone is a choice.
Answers answers_in(const Window& window, const RankWindow& rank, bool buffers_move);

struct ScheduleOverSkip {
  OnSkipPolicy::Schedule schedule;
  Location skipped;
};

/// Takes rank 0's windows in order. What a schedule did over a skip shows only at the optimizer's next call.
class SkipFollower {
 public:
  SkipFollower(const RateCurve& clean, const Survey& survey) : clean_(clean), survey_(survey) {}

  std::optional<ScheduleOverSkip> follow(const Window& window);

 private:
  struct Skip {
    double rate;  ///< That it used, or would have.
    bool would_move;
    Location where;
  };

  const RateCurve& clean_;
  const Survey& survey_;
  std::optional<Skip> skip_;
};

}  // namespace misstep::checker
