#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/calendar.h"
#include "harness/checker/ledger.h"
#include "harness/checker/result.h"
#include "harness/checker/resumption.h"
#include "harness/checker/run_end.h"
#include "harness/checker/specification.h"
#include "harness/checker/window.h"

namespace misstep::checker {

/// What holds for the whole run.
struct Run {
  const Scenario& scenario;
  const Policy& policy;
  const Calendar& calendar;
  const RunEnd& end;
  const history::History& history;
  const history::History* rerun;  ///< Null if there was none.
  const Resumption* resumption = nullptr;
};

/// One window, with all that has been worked out about it.
struct Evidence {
  const Window& window;
  const Rulings& rulings;
  const std::vector<std::optional<Ledger>>& ledgers;

  [[nodiscard]] const Ruling& ruling(const RankWindow& rank) const { return rulings.ranks[rank.rank]; }
  /// Whether all ranks were to apply the window and did, at one scale. Otherwise its weights mean nothing.
  [[nodiscard]] bool is_common_update() const;
};

/// One property's judgement of one run. It sees the windows in order, and keeps little of them.
class Check {
 public:
  explicit Check(const Run& run) : run_(run) {}
  virtual ~Check() = default;

  virtual void on_window(const Evidence& /*evidence*/) {}
  virtual void on_end() {}

  /// Adds the verdict and the findings to `result`.
  void report(std::string_view property, Result& result) const;

 protected:
  /// There is evidence for the property. Without any it ends `not_exercised`.
  void exercised(bool value = true) { exercised_ = value; }
  /// Only the first violation of each `cause` becomes a finding. The rest are counted.
  void violated(std::string_view cause, const Location& where, std::string message);
  void inconclusive(std::string why);
  /// Whether a ledger can be relied on. That exercises the property, and a broken one leaves it inconclusive.
  bool admit(const Ledger& ledger);

  const Run& run_;

 private:
  bool exercised_ = false;
  std::string doubt_;
  std::vector<Finding> findings_;
  std::map<std::string_view, std::size_t> finding_of_cause_;
};

struct Property {
  std::string_view name;
  std::string_view kind;  ///< "policy" or "safety".
  std::string_view statement;
  std::string_view method;  ///< How it is checked, and when it counts as exercised.
  std::string_view fix;
  std::unique_ptr<Check> (*make)(const Run&);
};

template <typename ConcreteCheck>
std::unique_ptr<Check> make_check(const Run& run) {
  return std::make_unique<ConcreteCheck>(run);
}

std::span<const Property> properties();

/// Such as "rank 1, window 2, batch 9".
std::string describe(const Location& where);

}  // namespace misstep::checker
