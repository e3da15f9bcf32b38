// The runs that follow a program's kill: its second start, and those to compare that with.

#include <algorithm>
#include <bit>

#include "harness/checker/resume/resumption.h"
#include "harness/engine/subjects/program/subject.h"

namespace misstep::engine::program {
namespace {

using history::Role;

bool is_restart(const Fault& fault) { return relaunches(fault.kind); }

/// What is left of the faults once a resume has rolled back those after batch `last`.
std::vector<Fault> faults_up_to(std::vector<Fault> faults, std::int64_t last) {
  std::erase_if(faults, [&](const Fault& fault) { return is_restart(fault) || fault.batch.lowest() > last; });
  for (Fault& fault : faults) {
    std::erase_if(fault.batch.listed, [&](std::int64_t batch) { return batch > last; });
    fault.batch.to = std::min(fault.batch.to.value_or(last), last);
  }
  return faults;
}

/// The faults as a run meets them that starts at batch `first`, and counts its batches from 0.
std::vector<Fault> faults_from(std::vector<Fault> faults, std::int64_t first) {
  std::erase_if(faults, [&](const Fault& fault) {
    return is_restart(fault) || (!fault.batch.endless() && fault.batch.highest() < first);
  });
  for (Fault& fault : faults) {
    std::erase_if(fault.batch.listed, [&](std::int64_t batch) { return batch < first; });
    for (std::int64_t& batch : fault.batch.listed) batch -= first;
    fault.batch.from = std::max<std::int64_t>(fault.batch.from - first, 0);
    if (fault.batch.to) *fault.batch.to -= first;
  }
  return faults;
}

}  // namespace

void Subject::add_restart(Record& record, const Execution& killed, const Plan& plan) {
  Plan second_start = plan;
  second_start.resumes = killed.folder();
  // A real restart draws new seeds too.
  second_start.seed += 2;
  if (record.scenario.program.against_ranks) return add_resume_on_other_ranks(record, second_start);
  // A clean run that went far, to a late epoch's end or save, need not be followed all the way again.
  const bool went_far = loop_.end.cut && loop_.batches > 2 * kCleanBudget.batches && !record.scenario.program.batches;
  if (went_far) second_start.budget = {.batches = kCleanBudget.batches};
  Scenario lasting = record.scenario;
  const bool faults_go_on = !faults_from(lasting.faults, killed.survey.batches() - 1).empty();
  // A program does not say at which batch it resumes. Where faults must follow it there, a trial finds that out, on
  // files of its own.
  const auto killed_again = faults_go_on ? execute(record.scenario, plan) : nullptr;
  const Execution& trial = killed_again ? *killed_again : killed;
  Plan first_try = second_start;
  first_try.resumes = trial.folder();
  auto resumed = execute(without_faults(record.scenario), first_try);
  const std::optional<std::int64_t> kept = checker::last_batch_kept(trial.history(), resumed->history(), loop_);
  if (faults_go_on && kept) {
    Scenario rest = without_faults(record.scenario);
    rest.faults = faults_from(lasting.faults, *kept + 1);
    resumed = execute(rest, second_start);
    std::erase_if(lasting.faults, is_restart);
  } else {
    lasting.faults = faults_up_to(lasting.faults, kept.value_or(-1));
  }
  record.add_run(Role::resumed, *resumed);
  if (resumed->failed_rank() || resumed->end.outcome == Outcome::timeout) record.output = resumed->output();
  if (!lasting.faults.empty()) record.add_run(Role::unbroken, *execute(lasting, plan));
  Plan again = plan_;
  // Rounded up, so that most cases share one.
  const auto reach =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(killed.survey.batches() + kCleanBudget.batches));
  if (went_far) again.budget = {.batches = std::min(reach, loop_.batches)};
  const std::lock_guard lock(repeats_mutex_);
  auto& repeat = repeats_[went_far ? again.budget.batches : 0];
  if (!repeat) repeat = execute(clean_scenario_, again);
  record.add_run(Role::repeat, *repeat);
}

}  // namespace misstep::engine::program
