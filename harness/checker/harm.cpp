#include "harness/checker/harm.h"

#include <algorithm>
#include <array>

namespace misstep::checker {
namespace {

struct Rung {
  std::string_view property;
  Stake stake;
  bool hides = false;
  std::string_view cause;  ///< If one cause is milder than the rest of its property.
};

/// Of two that lose as much, the one that leads to the other comes first, and then the one that gives no sign.
constexpr std::array kLadder{
    Rung{"nan-only-when-injected", Stake::run, true},
    Rung{"state-finite", Stake::run, true},
    Rung{"ranks-agree", Stake::run, true},
    Rung{"no-deadlock", Stake::run, true},
    Rung{"recovers", Stake::run, true},
    Rung{"checkpoint-kept", Stake::run},
    Rung{"parameters-learn", Stake::model},
    Rung{"batch-used-once", Stake::model},
    Rung{"accumulation-exact", Stake::model},
    Rung{"state-finite", Stake::model, true, "buffers"},
    Rung{"state-finite", Stake::model, true, "EMA"},
    Rung{"modes-consistent", Stake::model},
    Rung{"ranks-distinct", Stake::model},
    Rung{"data-covered", Stake::model},
    Rung{"scale-follows-policy", Stake::model},
    Rung{"skip-is-noop", Stake::model},
    Rung{"resume-identical", Stake::model},
    Rung{"memory-released", Stake::effort},
    Rung{"patience-exact", Stake::effort},
    Rung{"schedule-follows-updates", Stake::effort},
    Rung{"rerun-identical", Stake::effort},
};

}  // namespace

Harm harm_of(std::string_view property, std::string_view cause) {
  const auto find = [&](std::string_view wanted) {
    return std::ranges::find_if(kLadder,
                                [&](const Rung& rung) { return rung.property == property && rung.cause == wanted; });
  };
  const auto* rung = find(cause) != kLadder.end() ? find(cause) : find("");
  const auto place = static_cast<int>(rung - kLadder.begin());
  return rung == kLadder.end() ? Harm{place} : Harm{place, rung->stake, rung->hides};
}

}  // namespace misstep::checker
