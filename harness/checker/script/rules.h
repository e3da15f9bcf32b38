#pragma once

// The properties, as they apply to a loop that declares no policy. What no policy wants is an error. What some trainer
// does on purpose is a warning, which declaring its key turns into silence or into an error.

#include "harness/checker/script/judge.h"
#include "harness/checker/script/loop.h"
#include "harness/checker/script/verdicts.h"

namespace misstep::checker::script {

/// One cause of a finding, and the usual way to mend it.
struct Cause {
  std::string_view property;
  std::string_view name;
  std::string_view fix;
};

/// Both the windows' sizes and the gradient's clearings can show it.
inline constexpr Cause kDroppedTail{"batch-used-once", "dropped-tail", "also step after an epoch's last batch"};

struct Case {
  const Scenario& scenario;
  const Study& run;
  const Study& clean;  ///< The run itself, if there is no other.
  const References& references;
  Outcome outcome;
  Verdicts& verdicts;

  [[nodiscard]] bool declares(std::string_view key) const { return scenario.program.declares(key); }
  [[nodiscard]] const Policy& policy() const { return scenario.trainer; }
  /// Whether the batch comes after the state was lost, or after a huge finite gradient was applied as it was. All
  /// that is wrong from there on is an echo.
  [[nodiscard]] bool is_echo(std::int64_t batch) const { return harmed_after && batch > *harmed_after; }
  /// Whether a fault that never ends had begun by the run's end.
  [[nodiscard]] bool under_endless_fault() const;

  void report(Severity severity, const Cause& cause, const Location& where, std::string source,
              std::string message) const {
    verdicts.add({std::string(cause.property), severity, std::move(message), where, 1, std::string(cause.name),
                  std::move(source), std::string(cause.fix)});
  }
  void error(const Cause& cause, const Location& where, std::string source, std::string message) const {
    report(Severity::error, cause, where, std::move(source), std::move(message));
  }
  void warn(const Cause& cause, const Location& where, std::string source, std::string message) const {
    report(Severity::warning, cause, where, std::move(source), std::move(message));
  }

  std::optional<std::int64_t> harmed_after;
};

// Each is in its file under rules/.
void check_weights(const Case& c);
void check_usage(const Case& c);
void check_scaling(const Case& c);
void check_schedule(const Case& c);
void check_stopping(const Case& c);
void check_health(const Case& c);
void check_recovery(const Case& c);
void check_origin(const Case& c);
void check_memory(const Case& c);
void check_ranks(const Case& c);
void check_repeats(const Case& c);

/// Whether the schedule advanced over a skipped window, and that window. Nothing if the run does not show it.
std::optional<std::pair<bool, const Span*>> schedule_over_skip(const Case& c);

/// What the loop did about the faults, in a few words. Empty without a fault.
std::string describe_reaction(const Case& c);

/// Fills in the windows, the faults and the run's figures.
void tally(const Case& c, Result& result);

}  // namespace misstep::checker::script
