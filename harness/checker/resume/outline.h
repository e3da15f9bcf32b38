#pragma once

// The little of a program's run that a resume is judged by.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/checker/policy/clean_run.h"

namespace misstep::checker {

/// It holds a run's first few thousand batches, which is more than the engine asks of a program.
struct Outline {
  struct Batch {
    std::string data;
    std::optional<std::string> random;
    std::optional<std::int64_t> position;
    double scale = 1;
    bool last_of_epoch = false;
  };
  /// Digests, and the weights' sketch, after a call of the optimizer or at the start.
  struct State {
    std::int64_t batch = -1;
    std::int64_t window = -1;
    bool applied = false;
    double lr = 0;
    history::Summary weights;
    std::string optimizer;
    std::string buffers;
    std::string ema;
  };

  RunEnd end;
  std::vector<std::vector<Batch>> batches;            ///< By rank.
  std::map<std::int64_t, std::vector<State>> states;  ///< By optimizer, on rank 0. The first is the start.
  std::vector<Save> saves;                            ///< Of any rank.
  bool has_faults = false;
  bool whole = true;  ///< It reaches the program's own end.

  /// The state that an optimizer had once that batch was done.
  [[nodiscard]] const State* state_after(std::int64_t optimizer, std::int64_t batch) const;
};

Outline outline_of(const history::History& run, const CleanRun& clean);

/// See `last_batch_kept`.
std::optional<std::int64_t> find_resume_point(const Outline& killed, const Outline& resumed);

}  // namespace misstep::checker
