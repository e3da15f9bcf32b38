#include <fmt/format.h>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

class MemoryReleased : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    for (const RankWindow& rank : evidence.window.ranks) {
      for (const BatchRecord& batch : rank.batches) {
        for (const Pass& pass : batch.passes) check(pass.forward, evidence.window.at(rank, batch));
      }
    }
  }

 private:
  void check(const history::Forward& forward, const Location& where) {
    if (where.batch > 0) exercised();
    if (forward.held_tensors == 0) return;
    const std::string graph = !forward.held_from                 ? "an earlier graph"
                              : forward.held_from == where.batch ? "the graph of a failed attempt"
                                                                 : fmt::format("batch {}'s graph", *forward.held_from);
    violated("held", where,
             fmt::format("{} was still alive when batch {} began: {} of {}", graph, *where.batch,
                         counted(forward.held_tensors, "saved tensor"), byte_size(forward.held_bytes)));
  }
};

}  // namespace

Property memory_released() {
  return {"memory-released",
          "safety",
          "No tensor saved for an earlier batch's backward pass is alive at the start of a forward pass.",
          "The probe counts every tensor that autograd saves, until it is freed. Exercised by a second batch.",
          "drop the loss and the outputs before `continue`, and reset state that holds a graph",
          make_check<MemoryReleased>};
}

}  // namespace misstep::checker
