// The runs of a program on another number of ranks, for `against_ranks`.

#include <algorithm>

#include "harness/engine/subjects/program/subject.h"

namespace misstep::engine::program {
namespace {

/// The first is the sharp test. Rounding soon takes the weights too far apart for later ones to show much.
constexpr std::int64_t kUpdatesAgainstRanks = 4;

/// Of the first update, over all data-parallel ranks. It is 0 if that was not measured.
double samples_in_update(const checker::CleanRun& loop) {
  double samples = 0;
  if (loop.main().samples.empty()) return 0;
  for (const auto& [place, batch] : loop.main().samples.front().weights)
    samples += loop.survey.repeats_data(place.first) ? 0 : static_cast<double>(batch.samples);
  return samples;
}

}  // namespace

Subject& Subject::on_other_ranks(const Scenario& scenario) {
  const std::lock_guard lock(others_mutex_);
  std::shared_ptr<Subject>& other = others_[*scenario.program.against_ranks];
  if (!other) {
    Scenario changed = clean_scenario_;
    changed.trainer.ranks = static_cast<int>(*scenario.program.against_ranks);
    if (!changed.program.declares("ranks")) changed.program.declared.emplace_back("ranks");
    other = std::make_shared<Subject>(changed);
  }
  other->learn();
  return *other;
}

void Subject::add_other_ranks(Record& record) {
  Subject& other = on_other_ranks(record.scenario);
  if (!other.clean_) return;
  const auto run_briefly = [](Subject& subject, double batch_factor) {
    Plan plan = subject.plan_;
    plan.budget = {.batches = subject.loop_.steady + kUpdatesAgainstRanks * subject.loop_.window};
    plan.digests_rows = true;
    plan.batch_factor = batch_factor;
    return subject.execute(subject.clean_scenario_, plan);
  };
  record.add_run(history::Role::same_ranks, *run_briefly(*this, 1));
  if (other.failure_) return record.add_run(history::Role::other_ranks, *other.clean_);
  // Most scripts fix each rank's batch size. Under a DistributedSampler, a larger batch then has the same samples.
  const double ours = samples_in_update(loop_);
  const double theirs = samples_in_update(other.loop_);
  record.add_run(history::Role::other_ranks, *run_briefly(other, std::min(ours, theirs) > 0 ? ours / theirs : 1));
}

/// Its batches are other ones, so only the state that it starts from is compared.
void Subject::add_resume_on_other_ranks(Record& record, Plan plan) {
  Subject& other = on_other_ranks(record.scenario);
  if (other.failure_) return;
  plan.budget = {.batches = 2 * other.loop_.window};
  const auto resumed = other.execute(other.clean_scenario_, plan);
  record.add_run(history::Role::resumed, *resumed);
  if (resumed->failed_rank()) record.output = resumed->output();
}

}  // namespace misstep::engine::program
