#pragma once

// Collects what the properties find, and decides its severity.

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "harness/checker/policy/known_policy.h"
#include "harness/checker/result.h"
#include "harness/history/codec.h"

namespace misstep::checker {

enum class Gravity {
  harm,    ///< No policy wants it.
  choice,  ///< Some loop does it on purpose. It is an error only against a declared key.
  /// A choice that was an error in an earlier release, and stays one where a scenario expects that.
  choice_unless_expected,
};

/// A name for a difference between a ruling and what happened, and the usual way to mend it.
struct Cause {
  std::string_view name;
  std::string_view fix;  ///< Empty where the property's own advice is the right one.
  Gravity gravity = Gravity::harm;
  std::string_view key;              ///< Under `trainer`, by which a choice is declared.
  std::string_view name_in_trainer;  ///< Where reports and baselines of the built-in trainer call it otherwise.
  int since = 1;                     ///< The first `kCatalogue` in which it could be found in a program.
};

class Findings {
 public:
  explicit Findings(const KnownPolicy& policy, std::vector<history::Ignore> ignores = {})
      : policy_(policy), ignores_(std::move(ignores)) {}

  /// Only the first of each cause is kept. The rest are counted.
  void add(std::string_view property, const Cause& cause, const Location& where, const std::string& source,
           std::string message);
  /// Of several optimizers, the one with the most evidence counts.
  void add_evidence(std::string_view property, std::int64_t count);
  void add_doubt(std::string_view property, std::string why) { doubts_.emplace(property, std::move(why)); }
  void add_checked_key(std::string_view key) { checked_keys_.emplace(key); }
  void add_not_tested(std::string what);
  [[nodiscard]] bool has_error(std::string_view property) const;

  /// Fills in every property, the findings with the errors first, and what was not tested.
  void report(Result& result) const;

 private:
  [[nodiscard]] const history::Ignore* ignore_for(std::string_view property, std::string_view source) const;
  [[nodiscard]] Severity severity_of(std::string_view property, const Cause& cause) const;

  const KnownPolicy& policy_;
  std::vector<history::Ignore> ignores_;
  std::vector<Finding> findings_;
  std::vector<Finding> ignored_;
  std::map<std::string, std::int64_t, std::less<>> evidence_;
  std::map<std::string, std::string, std::less<>> doubts_;
  std::set<std::string, std::less<>> checked_keys_;
  std::vector<std::string> not_tested_;
};

}  // namespace misstep::checker
