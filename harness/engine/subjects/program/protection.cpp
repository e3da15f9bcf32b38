#include "harness/engine/subjects/program/protection.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <utility>

#include "harness/checker/harm.h"
#include "harness/engine/interrupt.h"
#include "harness/engine/pool.h"

namespace misstep::engine::program {
namespace {

using Identity = std::pair<std::string, std::string>;

Identity identity_of(const Finding& finding) { return {finding.property, finding.cause}; }

/// Cases that differ only in where their faults strike are of one kind.
std::string kind_of_case(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return name;
}

/// Any other run keeps its bits, and so its findings.
bool may_be_skipped(const Result& result) {
  return result.first_nonfinite || std::ranges::any_of(result.faults, makes_spike, &FaultResult::kind);
}

class Trials {
 public:
  Trials(const TestPlan& plan, const std::vector<CaseResult>& cases) : plan_(plan), cases_(cases) {
    for (std::size_t index = 0; index < cases.size(); ++index) {
      const Result& result = *cases[index].result;
      for (const Finding& finding : result.findings) {
        Cause& cause = causes_[identity_of(finding)];
        cause.severity = std::min(cause.severity, finding.severity);
        if (!may_be_skipped(result)) cause.protect = Protection::leaves;
        if (cause.kinds.insert(kind_of_case(result.name)).second) cause.cases.push_back(index);
      }
    }
  }

  /// Tries the first `most` cases of each cause that may yet be cured.
  void run(std::size_t most, int jobs) {
    std::vector<std::size_t> wanted;
    for (const auto& [identity, cause] : causes_) {
      for (std::size_t i = 0; i < std::min(most, cause.cases.size()) && cause.protect != Protection::leaves; ++i) {
        if (protected_.try_emplace(cause.cases[i]).second) wanted.push_back(cause.cases[i]);
      }
    }
    if (wanted.empty()) return;
    std::vector<std::shared_ptr<Subject>> subjects;
    subjects.reserve(wanted.size());
    for (const std::size_t index : wanted) subjects.push_back(subject_for(protected_scenario(index)));
    Pool({}, std::min<std::size_t>(jobs, wanted.size()))
        .for_each(wanted.size(), [&](Runner& /*runner*/, std::size_t i) {
          try {
            protected_.at(wanted[i]) = subjects[i]->run(protected_scenario(wanted[i]), RunAs::standard_case).result;
          } catch (const std::exception&) {
            return;  // The finding stands as it is, and says nothing of `protect`.
          }
        });
    for (auto& [identity, cause] : causes_) {
      for (const std::size_t index : cause.cases) cause.protect = std::max(cause.protect, effect(identity, index));
    }
  }

  [[nodiscard]] std::optional<Protection> verdict(const Finding& finding) const {
    return causes_.at(identity_of(finding)).protect;
  }

 private:
  struct Cause {
    Severity severity = Severity::warning;
    std::set<std::string> kinds;
    std::vector<std::size_t> cases;     ///< The first of each kind.
    std::optional<Protection> protect;  ///< The least that it did in any of them.
  };

  [[nodiscard]] Scenario protected_scenario(std::size_t index) const {
    Scenario scenario = *cases_[index].scenario;
    scenario.program.protect = true;
    return scenario;
  }

  /// A clean run in which nothing is bad is the same under `protect`, and need not be made again.
  std::shared_ptr<Subject> subject_for(const Scenario& scenario) {
    const std::shared_ptr<Subject>& plain = scenario.program.shorten ? plan_.shortened : plan_.subject;
    const checker::CleanRun* loop = plain->learn();
    if (loop != nullptr && !loop->survey.last_trouble && !scenario.faults.empty()) return plain;
    return *kept_.insert(Subject::of(scenario)).first;
  }

  [[nodiscard]] std::optional<Protection> effect(const Identity& identity, std::size_t index) const {
    const auto tried = protected_.find(index);
    if (tried == protected_.end() || !tried->second.outcome) return std::nullopt;
    const Result& result = tried->second;
    std::optional<Protection> effect;
    if (result.status == Status::passed || result.status == Status::failed) effect = Protection::cures;
    for (const Finding& finding : result.findings) {
      const bool is_milder = finding.severity > causes_.at(identity).severity;
      if (identity_of(finding) == identity)
        effect = std::max(effect, {is_milder ? Protection::softens : Protection::leaves});
      // To trade it for another error that loses the run is no cure.
      const bool is_new = finding.severity == Severity::error && !causes_.contains(identity_of(finding));
      if (is_new && checker::harm_of(finding.property, finding.cause).stake == checker::Stake::run)
        effect = Protection::leaves;
    }
    return effect;
  }

  const TestPlan& plan_;
  const std::vector<CaseResult>& cases_;
  std::map<Identity, Cause> causes_;
  std::map<std::size_t, Result> protected_;  ///< By case.
  std::set<std::shared_ptr<Subject>> kept_;
};

}  // namespace

void try_protection(const TestPlan& plan, const std::vector<CaseResult>& cases, int jobs) {
  Trials trials(plan, cases);
  // What is not cured mostly shows that in its first case.
  trials.run(1, jobs);
  trials.run(cases.size(), jobs);
  if (interrupted()) return;
  for (const CaseResult& each : cases) {
    for (Finding& finding : each.result->findings) finding.protect = trials.verdict(finding);
  }
}

}  // namespace misstep::engine::program
