#include <fmt/format.h>

#include <algorithm>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class NanOnlyWhenInjected : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    const Window& window = evidence.window;
    if (window.poisoned_before() || harmed_) return;
    for (const RankWindow& rank : window.ranks) {
      scale_drifted_ = scale_drifted_ || rank.scale_drifted();
      for (const BatchRecord& batch : rank.batches) check(batch, window.at(rank, batch));
    }
    for (const RankWindow& rank : window.ranks) {
      const Ruling& ruling = evidence.ruling(rank);
      if (ruling.judged) backing_off_ = ruling.backs_off;
      const auto has_spike = [](const BatchRecord& batch) { return batch.has_fault({FaultKind::grad_overflow}); };
      // A spike that was applied whole may blow up any later batch, and a fault did put it there.
      harmed_ = harmed_ || (rank.applied() && !run_.policy.clip_norm && std::ranges::any_of(rank.batches, has_spike));
    }
  }

  void on_end() override {
    if (backing_off_) exercised(false);
  }

 private:
  void check(const BatchRecord& batch, const Location& where) {
    if (batch.has_loss()) exercised();
    const auto& first = batch.first_nonfinite;
    std::string origin = first && first->module ? fmt::format(", first in {}", *first->module) : "";
    if (first && first->op) origin += fmt::format(" ({})", *first->op);
    if (batch.bad_loss()) {
      if (batch.bad_loss_injected()) return;
      violated("loss", where, fmt::format("batch {}'s loss turned non-finite by itself{}", batch.number(), origin));
    } else if (batch.bad_gradient() && !batch.bad_gradient_injected()) {
      if (can_back_off(run_.policy, batch.batch.scale) || scale_drifted_) return;
      violated(
          "gradient", where,
          fmt::format("batch {}'s gradient turned non-finite by itself under a finite loss{}", batch.number(), origin));
    }
  }

  bool backing_off_ = false;
  bool harmed_ = false;
  bool scale_drifted_ = false;
};

}  // namespace

Property nan_only_when_injected() {
  return {"nan-only-when-injected",
          "safety",
          "Nothing turns non-finite unless a fault put it there.",
          "Every loss and every batch's gradient is tested. An fp16 overflow that backing off clears is excused, and a "
          "degenerate batch excuses nothing. Not exercised if the run ends while its scale is backing off.",
          "guard the operation that `first_nonfinite` points to, or compute it in fp32",
          make_check<NanOnlyWhenInjected>};
}

}  // namespace misstep::checker
