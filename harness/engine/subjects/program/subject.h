#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "harness/engine/subjects/program/budget.h"
#include "harness/engine/subjects/program/execution.h"
#include "harness/engine/subjects/program/failure.h"
#include "harness/engine/subjects/program/prepared_start.h"

namespace misstep::engine::program {

/// A scenario's run with all that its verdict rests on, which can so be judged again.
struct Record {
  Scenario scenario;
  history::History history;
  std::vector<std::shared_ptr<ScratchFolder>> folders;  ///< That the history is read from.
  std::string output;                                   ///< The end of what the program wrote, if it failed.

  void add_run(history::Role role, const Execution& run) {
    history.add_run(role, run.history());
    folders.push_back(run.history_folder());
  }
};

struct Judged {
  Result result;
  std::optional<Record> record;  ///< Unset if nothing ran.
};

/// A user's program, learned once, on which scenarios may then be run from any thread.
class Subject {
 public:
  /// The one that is alive for the same command and settings, or else a new one.
  static std::shared_ptr<Subject> of(const Scenario& scenario);
  explicit Subject(const Scenario& scenario);

  /// Makes the clean run and its references, once. Null if the program cannot be tested. Throws Interrupted.
  const checker::CleanRun* learn();
  /// After `learn`: pays once for what so many standard cases would each do before their faults. Throws Interrupted.
  void prepare_for(std::size_t cases);
  Judged run(Scenario scenario, RunAs run_as);
  /// Runs it to its batch `last`, and gives each rank's log of the operations from batch `first` on.
  std::vector<std::string> log_operations(Scenario scenario, std::int64_t first, std::int64_t last);

  // What the clean run took, and the rerun, which is about as long as a case.
  [[nodiscard]] std::int64_t peak_memory_bytes() const;
  [[nodiscard]] double seconds_of_rerun() const {
    return references_.contains(history::Role::rerun) ? references_.at(history::Role::rerun)->seconds : 0;
  }

  /// After `learn`, for a scenario with `shorten`.
  [[nodiscard]] const std::optional<Shortening>& shortening() const { return plan_.shortening; }
  /// Why `learn` gave nothing.
  [[nodiscard]] std::string problem() const { return failure_ ? failure_->problem : ""; }

  /// Empty until the program has been learned.
  [[nodiscard]] std::string torch_version() const { return clean_ ? clean_->torch_version : ""; }

 private:
  static Scenario without_faults(Scenario scenario);
  void find_a_way_to_run();
  /// It stays off only if the program then runs.
  void try_without_compiling();
  void resolve_faults(Scenario& scenario) const;
  void find_a_way_to_shorten();
  void make_references();
  /// Afresh from now on, if a forked run fails where the clean one did not.
  std::unique_ptr<Execution> execute_reference(Plan plan);
  /// From the prepared start, if that can serve it.
  std::unique_ptr<Execution> execute_case(const Scenario& scenario, const Plan& plan);
  std::unique_ptr<Execution> execute(const Scenario& scenario, Plan plan);
  [[nodiscard]] Record record_of(const Scenario& scenario, const Execution& run, RunAs run_as) const;
  [[nodiscard]] Result judge(Record& record) const;
  /// The same program on the scenario's `against_ranks`. It may have failed to learn it.
  Subject& on_other_ranks(const Scenario& scenario);
  void add_other_ranks(Record& record);
  void add_resume_on_other_ranks(Record& record, Plan plan);
  void add_restart(Record& record, const Execution& killed, const Plan& plan);
  void add_worsened(Record& record, const Plan& plan);
  /// Whether the program, given the time, goes back to good weights by itself. It is tried once.
  bool rolls_back();
  /// Runs once more up to a NaN that arose by itself, to name its operation. Null if there is none without a name.
  std::unique_ptr<Execution> trace_origin(const Record& record, const Result& result);
  [[nodiscard]] Result refusal(const Scenario& scenario) const;

  Scenario clean_scenario_;
  std::shared_ptr<Subject> unshortened_;
  std::shared_ptr<Launcher> launcher_;  ///< Shared with that, for its imports.
  std::once_flag learned_;
  Plan plan_;
  std::optional<Failure> failure_;
  std::optional<std::string> uncompiled_;  ///< Why `torch.compile` is off.
  std::unique_ptr<Execution> clean_;
  std::map<history::Role, std::unique_ptr<Execution>> references_;
  std::mutex repeats_mutex_;
  std::map<std::int64_t, std::unique_ptr<Execution>> repeats_;  ///< By how many batches they have at most.
  std::mutex worsened_mutex_;
  std::map<std::string, std::unique_ptr<Execution>> worsened_;  ///< By the batches that are struck, and the budget.
  std::mutex others_mutex_;
  std::map<std::int64_t, std::shared_ptr<Subject>> others_;  ///< By their ranks.
  std::once_flag tried_poison_;
  bool rolls_back_ = false;
  checker::CleanRun loop_;
  std::unique_ptr<PreparedStart> prepared_;
  std::atomic<bool> trusts_prepared_ = false;
};

}  // namespace misstep::engine::program
