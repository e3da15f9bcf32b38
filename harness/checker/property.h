#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/findings.h"
#include "harness/checker/policy/specification.h"
#include "harness/checker/resume/resumption.h"

namespace misstep::checker {

/// What holds for the whole run, as one optimizer sees it.
struct Run {
  const Scenario& scenario;
  const KnownPolicy& known;
  const Policy& policy;  ///< `known.values`.
  const RunEnd& end;
  const history::History& history;
  const Resumption& resumption;
  Findings& findings;
  const Calendar* calendar = nullptr;  ///< Of the built-in trainer.
  // Of a program. For the built-in trainer they are blank.
  const CleanRun& clean;
  const OptimizerProfile& profile;
  const Survey& survey;
  bool is_main = true;  ///< The first optimizer, with which whatever concerns none is judged.

  /// The history of one life of the loop. The built-in trainer's has several after a restart, and an unbroken one.
  [[nodiscard]] history::History unbroken() const { return history.reference().value_or(history); }
  /// Whether the batch comes after the state was lost, or after a spike was applied as it was.
  [[nodiscard]] bool is_echo(std::int64_t batch) const { return survey.harmed_after && batch > *survey.harmed_after; }
};

/// One window, with all that has been worked out about it.
struct Evidence {
  const Window& window;
  const Rulings& rulings;
  const std::optional<history::Start>& start;  ///< Rank 0's.
  // Whatever is wrong once the run has been harmed is an echo of that.
  bool harmed_before = false;
  bool harmed_after = false;
  bool before_faults = true;

  [[nodiscard]] const Ruling& ruling(const RankWindow& rank) const { return rulings.ranks[rank.rank]; }
  /// Whether all ranks were to apply the window and did, at one scale. Otherwise its weights mean nothing.
  [[nodiscard]] bool is_common_update() const;
};

/// One property's judgement of one optimizer's run. It sees the windows in order, and keeps little of them.
class Check {
 public:
  Check(const Run& run, std::string_view property) : run_(run), property_(property) {}
  virtual ~Check() = default;

  void see(const Evidence& evidence);
  void finish();

 protected:
  virtual void on_window(const Evidence& /*evidence*/) {}
  virtual void on_end() {}

  /// The present window is evidence for the property. Without any it ends `not_exercised`.
  void exercised() { is_evidence_ = true; }
  void set_evidence(std::int64_t count) { evidence_ = count; }
  void found(const Cause& cause, const Location& where, const std::string& source, std::string message);
  void inconclusive(std::string why) { run_.findings.add_doubt(property_, std::move(why)); }
  /// Whether the key is declared. If so, it now counts as checked.
  bool checks(std::string_view key);
  /// Whether the ledger's weights can be relied on. One that is broken leaves the property inconclusive.
  bool admit(const Window& window, const RankWindow& rank);

  const Run& run_;

 private:
  std::string_view property_;
  std::int64_t evidence_ = 0;
  bool is_evidence_ = false;
};

using MakeCheck = std::unique_ptr<Check> (*)(const Run&, std::string_view property);

struct Property {
  std::string_view name;
  std::string_view kind;  ///< "policy" or "safety".
  std::string_view statement;
  std::string_view method;  ///< How it is checked, and when it counts as exercised.
  std::string_view fix;
  std::vector<MakeCheck> checks;
  std::string_view needs;            ///< What a run must have to exercise it.
  std::string_view unit = "window";  ///< Of its evidence.
  /// Of a whole run. A scenario that expects findings is judged on these only if it names one.
  bool of_whole_run = false;
};

template <typename ConcreteCheck>
std::unique_ptr<Check> make_check(const Run& run, std::string_view name) {
  return std::make_unique<ConcreteCheck>(run, name);
}

std::span<const Property> properties();

/// Such as "rank 1, window 2, batch 9".
std::string describe(const Location& where);

}  // namespace misstep::checker
