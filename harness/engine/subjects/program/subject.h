#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "harness/checker/script/loop.h"
#include "harness/engine/subjects/program/execution.h"
#include "harness/engine/subjects/program/failure.h"

namespace misstep::engine::program {

/// How far a run goes when its scenario does not say.
enum class Reach {
  evidence,  ///< A few windows past its faults.
  whole,     ///< As far as that, and to the program's own end if the clean run got there.
};

/// A user's program, learned once, on which scenarios may then be run from any thread.
class Subject {
 public:
  /// The one that is alive for the same command and settings, or else a new one.
  static std::shared_ptr<Subject> of(const Scenario& scenario);
  explicit Subject(const Scenario& scenario);

  /// Makes the clean run and its references, once. Null if the program cannot be tested. Throws Interrupted.
  const checker::script::Loop* learn();
  /// `history` is where to keep it.
  Result run(Scenario scenario, Reach reach, const std::optional<std::filesystem::path>& history = std::nullopt);

  /// Empty until the program has been learned.
  [[nodiscard]] std::string torch_version() const { return clean_ ? clean_->torch_version : ""; }

 private:
  void find_a_way_to_run();
  void make_references();
  [[nodiscard]] Horizon horizon_for(const Scenario& scenario, Reach reach) const;
  std::unique_ptr<Execution> execute(const Scenario& scenario, Plan plan);
  /// Runs once more up to a NaN that arose by itself, to name its operation.
  void trace_origin(const Scenario& scenario, Execution& run);
  [[nodiscard]] Result refusal(const Scenario& scenario) const;

  Scenario clean_scenario_;
  Launcher launcher_;
  std::once_flag learned_;
  Plan plan_;
  std::optional<Failure> failure_;
  std::unique_ptr<Execution> clean_;
  std::unique_ptr<Execution> rerun_;
  std::unique_ptr<Execution> rescaled_;
  checker::script::Loop loop_;
};

}  // namespace misstep::engine::program
