#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class ResumeIdentical : public Check {
 public:
  using Check::Check;

  void on_end() override {
    if (run_.resumption == nullptr) return;
    const Resumption& resumption = *run_.resumption;
    exercised(resumption.compared);
    for (const Resumption::Flaw& flaw : resumption.flaws) violated(flaw.cause, flaw.where, flaw.message);
    if (!resumption.doubt.empty()) inconclusive(resumption.doubt);
    // With a rerun, this is for rerun-identical to report.
    if (resumption.nondeterministic && run_.rerun == nullptr) {
      inconclusive("the run differed from the unbroken one even before the restart");
    }
  }
};

}  // namespace

Property resume_identical() {
  return {"resume-identical",
          "safety",
          "A run that was restarted ends as one that was not: weights, scale, patience, data order, randomness.",
          "The scenario is also run without its restarts, and every window of the two is compared, bit for bit, on "
          "every rank. The run must also resume from its last good checkpoint. Exercised by a `restart` that fires.",
          "save all that the loop carries from one window to the next, to a new file that is renamed once it is whole",
          make_check<ResumeIdentical>};
}

}  // namespace misstep::checker
