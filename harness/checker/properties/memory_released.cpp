#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr std::string_view kDropTheGraph =
    "drop the loss and the outputs before `continue`, or do the batch in a function of its own";
constexpr Cause kHeld{"held", kDropTheGraph};
/// A batch that was never meant for training may be an evaluation that lacks `no_grad`.
constexpr Cause kHeldWithoutTrouble{"held", kDropTheGraph, Gravity::choice};
constexpr Cause kRetained{
    .name = "retained",
    .fix = "leave out `retain_graph=True` on the last backward pass, and detach or reset state that outlives the batch",
    .name_in_trainer = "held"};
constexpr Cause kPilesUp{.name = "piles-up",
                         .fix = "detach what outlives its batch, such as a model's state or a running sum",
                         .gravity = Gravity::choice,
                         .since = 2};
constexpr Cause kLossesKept{
    .name = "losses-kept",
    .fix = "keep `loss.item()` or `output.detach()` for the log, and no tensor that has a graph",
    .gravity = Gravity::choice,
    .since = 3};
constexpr Cause kRecomputationNotAsDeclared{
    .name = "not-as-declared", .fix = "change the model, or `activation_checkpointing`", .since = 2};

// Backward frees what lies under the loss. A side branch, such as an output that no loss uses, stays with its variable
// and harms nobody. So after a backward pass only the graph as a whole counts, and without one any real part of it.
constexpr double kWholeGraph = 0.9;
constexpr double kPartOfGraph = 0.1;
/// A side branch goes when its variable is next assigned. So many at once are kept by something that grows.
constexpr std::int64_t kGraphsPiledUp = 8;
/// More than the probe for scripts follows.
constexpr std::size_t kBatchesRemembered = 16;

class MemoryReleased : public Check {
 public:
  using Check::Check;

 private:
  struct Earlier {
    std::int64_t batch;
    bool ran_backward;
    bool troubled;
    std::string loss_source;
  };

  void on_window(const Evidence& evidence) override {
    if (!run_.is_main) return;
    earlier_.resize(evidence.window.ranks.size());
    for (const RankWindow& rank : evidence.window.ranks) {
      for (const BatchRecord& batch : rank.batches) {
        std::deque<Earlier>& earlier = earlier_[rank.rank];
        if (rank.repeats_batch) continue;
        earlier.push_back({batch.number(), batch.ran_backward, batch.troubled(), batch.loss_source()});
        if (earlier.size() > kBatchesRemembered) earlier.pop_front();
        for (const Pass& pass : batch.passes) check(pass.forward, evidence.window.at(rank, batch), earlier);
        if (!run_.known.exhaustive && !batch.troubled()) check_recomputation(batch, evidence.window.at(rank, batch));
      }
    }
  }

  void check(const history::Forward& forward, const Location& where, const std::deque<Earlier>& earlier) {
    if (where.batch > 0) exercised();
    if (forward.held_tensors == 0) return check_losses(forward, where, earlier);
    const auto known = std::ranges::find(earlier, forward.held_from.value_or(*where.batch - 1), &Earlier::batch);
    const Earlier holder = known != earlier.end() ? *known : Earlier{0, true, false};
    const double least =
        (holder.ran_backward ? kWholeGraph : kPartOfGraph) * static_cast<double>(forward.held_of_bytes.value_or(0));
    if (static_cast<double>(forward.held_bytes) < least) {
      if (forward.held_graphs < kGraphsPiledUp) return;
      return found(
          kPilesUp, where, holder.loss_source,
          fmt::format("parts of the last {} batches' graphs were still alive when batch {} began, with up to {} each",
                      *forward.held_graphs, *where.batch, byte_size(forward.held_bytes)));
    }
    const std::string graph = !forward.held_from                 ? "an earlier graph"
                              : forward.held_from == where.batch ? "the graph of a failed attempt"
                                                                 : fmt::format("batch {}'s graph", *forward.held_from);
    found(holder.ran_backward ? kRetained
          : holder.troubled   ? kHeld
                              : kHeldWithoutTrouble,
          where, holder.loss_source,
          fmt::format("{} was still alive when batch {} began: {} of {}", graph, *where.batch,
                      counted(forward.held_tensors, "saved tensor"), byte_size(forward.held_bytes)));
  }

  /// Backward frees a graph's tensors, and its nodes stay for as long as its loss does.
  void check_losses(const history::Forward& forward, const Location& where, const std::deque<Earlier>& earlier) {
    if (forward.held_losses < run_.policy.accumulation + kGraphsPiledUp) return;
    found(kLossesKept, where, earlier.front().loss_source,
          fmt::format(
              "memory grows with each batch: the autograd nodes of {} earlier ones were alive when batch {} began",
              *forward.held_losses, *where.batch));
  }

  void on_end() override {
    const auto is_estimated = [](const Survey::Rank& rank) { return rank.end.allocator == false; };
    if (run_.survey.fired.contains(FaultKind::memory_limit) && std::ranges::any_of(run_.survey.ranks, is_estimated)) {
      run_.findings.add_not_tested(
          "a limit on real allocations: misstep has no allocator for this PyTorch or device, so it counted only "
          "weights, "
          "gradients, the optimizer's state and saved tensors");
    }
  }

  void check_recomputation(const BatchRecord& batch, const Location& where) {
    // Only the probe for scripts, which names each loss's site, sees it.
    const auto is_seen = [](const Pass& pass) { return pass.backward && pass.backward->site; };
    if (std::ranges::none_of(batch.passes, is_seen) || !checks("activation_checkpointing")) return;
    const bool recomputed = std::ranges::any_of(
        batch.passes, [](const Pass& pass) { return pass.backward && pass.backward->recomputed.value_or(false); });
    if (recomputed == run_.policy.activation_checkpointing) return;
    found(kRecomputationNotAsDeclared, where, batch.forward_source(),
          fmt::format("batch {}'s backward pass recomputed {}, and `activation_checkpointing` is declared as {}",
                      batch.number(), recomputed ? "activations" : "nothing", run_.policy.activation_checkpointing));
  }

  std::vector<std::deque<Earlier>> earlier_;  ///< By rank.
};

}  // namespace

Property memory_released() {
  return {"memory-released",
          "safety",
          "No tensor saved for an earlier batch's backward pass is alive at the start of a forward pass.",
          "The probe counts every tensor that autograd saves, until it is freed. Exercised by a second batch.",
          "drop the loss and the outputs before `continue`, and reset state that holds a graph",
          {make_check<MemoryReleased>},
          "a second batch"};
}

}  // namespace misstep::checker
