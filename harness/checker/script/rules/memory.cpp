// memory-released.

#include <fmt/format.h>

#include "harness/checker/script/rules.h"
#include "harness/support/text.h"

namespace misstep::checker::script {
namespace {

constexpr std::string_view kReleased = "memory-released";
constexpr Cause kSkipped{kReleased, "held",
                         "drop the loss and the outputs before `continue`, or do the batch in a function of its own"};
constexpr Cause kRetained{
    kReleased, "retained",
    "leave out `retain_graph=True` on the last backward pass, and detach or reset state that outlives the batch"};

/// Backward frees what lies under the loss. A side branch, such as an output that no loss uses, stays with its variable
/// and harms nobody, so after a backward pass only the graph as a whole counts.
bool holds_the_graph(const history::Forward& forward, bool ran_backward) {
  if (!forward.held_of_bytes) return forward.held_tensors > 0;
  return static_cast<double>(forward.held_bytes) >=
         (ran_backward ? 0.9 : 0.1) * static_cast<double>(*forward.held_of_bytes);
}

}  // namespace

void check_memory(const Case& c) {
  for (const Course& course : c.run.courses) {
    if (course.lane_number != c.run.main()->lane_number) continue;
    for (const BatchTrace& batch : course.trace->batches) {
      const std::int64_t number = batch.batch.batch;
      const history::Forward& forward = batch.forward;
      if (number > 0) c.verdicts.exercised(kReleased);
      const BatchTrace* holder = course.trace->find(forward.held_from.value_or(number - 1));
      if (holder == nullptr || forward.held_tensors == 0 || !holds_the_graph(forward, holder->ran_backward)) continue;
      const std::int64_t from = holder->batch.batch;
      // A batch that was never meant for training may be an evaluation that lacks `no_grad`.
      const bool harms = holder->ran_backward || c.run.trace.troubled(from, from);
      c.report(harms ? Severity::error : Severity::warning, holder->ran_backward ? kRetained : kSkipped,
               c.run.at(course.rank, number), course.loss_source(from),
               fmt::format("batch {}'s graph was still alive when batch {} began: {} of {}", from, number,
                           counted(forward.held_tensors, "saved tensor"), byte_size(forward.held_bytes)));
    }
  }
}

}  // namespace misstep::checker::script
