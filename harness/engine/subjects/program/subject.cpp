#include "harness/engine/subjects/program/subject.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/checker/checker.h"
#include "harness/engine/runner.h"
#include "harness/engine/subjects/program/caches.h"
#include "harness/engine/subjects/program/ignores.h"
#include "harness/engine/subjects/program/shortening.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/text.h"

namespace misstep::engine::program {
namespace {

using history::Role;

/// A rerun goes so many windows past the one in which faults are placed.
constexpr std::int64_t kWindowsOfRerun = 3;
constexpr double kQuarterScale = 0.25;
/// With fewer cases, one more start of the program costs more than it saves.
constexpr std::size_t kLeastCasesToPrepare = 3;

Scenario without_shortening(Scenario scenario) {
  scenario.program.shorten = false;
  return scenario;
}

std::string last_line(const std::string& output) {
  const std::string text = output.substr(0, output.find_last_not_of("\r\n") + 1);
  return text.substr(text.rfind('\n') + 1);
}

}  // namespace

std::shared_ptr<Subject> Subject::of(const Scenario& scenario) {
  static std::recursive_mutex mutex;
  static std::map<std::string, std::weak_ptr<Subject>> alive;
  const Program& program = scenario.program;
  const std::string key =
      fmt::format("{} {:?} {:?} {} {} {} {} {} {} {} {} {} {} {}", program.command, program.directory,
                  program.loss.value_or(""), program.local, program.declares("ranks") ? scenario.trainer.ranks : 0,
                  scenario.seed, program.redirect, program.fork, program.hides_gpu, scenario.timeout,
                  program.has_timeout, program.declares("ema") && scenario.trainer.ema, program.shorten,
                  program.protect ? to_json(scenario.trainer) : "");
  const std::lock_guard lock(mutex);
  std::shared_ptr<Subject> subject = alive[key].lock();
  if (!subject) alive[key] = subject = std::make_shared<Subject>(scenario);
  return subject;
}

Scenario Subject::without_faults(Scenario scenario) {
  scenario.faults.clear();
  scenario.expect = {};
  scenario.program.batches.reset();
  scenario.program.against_ranks.reset();
  return scenario;
}

Subject::Subject(const Scenario& scenario)
    : clean_scenario_(without_faults(scenario)),
      unshortened_(scenario.program.shorten ? of(without_shortening(scenario)) : nullptr),
      launcher_(unshortened_ ? unshortened_->launcher_ : std::make_shared<Launcher>(scenario)),
      plan_{.budget = kCleanBudget, .fork = scenario.program.fork, .seed = scenario.seed % (1U << 31U)} {}

std::unique_ptr<Execution> Subject::execute(const Scenario& scenario, Plan plan) {
  if (const Subject* teacher = clean_ ? this : unshortened_.get()) plan.learned = teacher->clean_->folder().string();
  auto run = std::make_unique<Execution>(*launcher_, scenario, plan);
  if (!clean_) publish_downloads(run->folder() / "shadow");
  if (!run->survey.relaunched_at) run->drop_files();
  return run;
}

void Subject::prepare_for(std::size_t cases) {
  if (cases < kLeastCasesToPrepare || !plan_.fork || loop_.ranks > 1 || !clean_->mark("safe-to-fork")) return;
  Plan plan = plan_;
  plan.learned = clean_->folder().string();
  plan.prepares_up_to = loop_.steady;
  try {
    prepared_ = std::make_unique<PreparedStart>(*launcher_, clean_scenario_, plan);
  } catch (const std::runtime_error&) {
    return;  // The cases will meet the same lack, and report it.
  }
  trusts_prepared_ = prepared_->is_waiting();
  if (!trusts_prepared_) prepared_.reset();
}

std::unique_ptr<Execution> Subject::execute_case(const Scenario& scenario, const Plan& plan) {
  const auto comes_later = [&](const Fault& fault) {  // The data of a short rank ends before its batch begins.
    return !relaunches(fault.kind) && !strikes_metric(fault.kind) && fault.kind != FaultKind::rank_short &&
           fault.batch.lowest() >= loop_.steady;
  };
  // `protect` must see the run from its start.
  const bool starts_alike = scenario.program.protect == clean_scenario_.program.protect;
  if (!trusts_prepared_ || !starts_alike || !std::ranges::all_of(scenario.faults, comes_later))
    return execute(scenario, plan);
  Plan forked = plan;
  forked.prepared = prepared_->folder();
  auto run = execute(scenario, forked);
  if (run->end.outcome != Outcome::crashed && run->end.outcome != Outcome::timeout) return run;
  // The fork may be to blame, for a thread that it has lost.
  auto again = execute(scenario, plan);
  if (again->end.outcome != run->end.outcome) trusts_prepared_ = false;
  return again;
}

std::int64_t Subject::peak_memory_bytes() const {
  return static_cast<std::int64_t>(parse_number(clean_->mark("peak-memory").value_or("")).value_or(0)) * loop_.ranks;
}

/// Each attempt is nearer to the plain command than the last, so the failure that remains is the script's own.
void Subject::find_a_way_to_run() {
  std::optional<Failure> when_redirected;
  for (;;) {
    clean_.reset();
    clean_ = execute(clean_scenario_, plan_);
    failure_ = failure_of(*clean_, launcher_->command());
    if (failure_ && clean_->mark("compiled")) try_without_compiling();
    if (!failure_ || failure_->status != Status::error || failure_->missing) return;
    if (clean_scenario_.program.redirect && !launcher_->hides_gpus() && clean_->mark("too-few-gpus")) {
      launcher_->hide_gpus();
    } else if (plan_.pretend && clean_->mark("pretended")) {
      plan_.pretend = false;
      when_redirected = failure_;
    } else if (plan_.fork && !launcher_->command().python.empty()) {
      plan_.fork = false;
    } else {
      // A script that insists on a GPU now says only that, which hides why the redirection did not do.
      if (when_redirected && last_line(when_redirected->output) != last_line(failure_->output))
        failure_->problem += "; with CUDA redirected to the CPU it ended with: " + last_line(when_redirected->output);
      return;
    }
  }
}

void Subject::try_without_compiling() {
  auto compiled = std::move(clean_);
  plan_.compiles = false;
  clean_ = execute(clean_scenario_, plan_);
  plan_.compiles = failure_of(*clean_, launcher_->command()).has_value();
  if (plan_.compiles) {
    clean_ = std::move(compiled);
    return;
  }
  uncompiled_ = compiled->end.reason.empty() ? failure_->problem : compiled->end.reason;
  failure_.reset();
}

void Subject::find_a_way_to_shorten() {
  const checker::CleanRun* whole = unshortened_->learn();
  failure_ = unshortened_->failure_;
  if (whole == nullptr) return;
  plan_ = unshortened_->plan_;
  uncompiled_ = unshortened_->uncompiled_;
  plan_.shortening = shortening_for(*whole);
  if (!plan_.shortening) {
    failure_ = {Status::inconclusive,
                "its epochs cannot be shortened: that takes a DataLoader with a length of several windows"};
    return;
  }
  plan_.budget = shortened_budget(*plan_.shortening, *whole);
  // An evaluation may count on all of its data.
  for (const bool all_loaders : {true, false}) {
    plan_.shortening->all_loaders = all_loaders;
    clean_.reset();
    clean_ = execute(clean_scenario_, plan_);
    const bool fails = clean_->failed_rank() && !clean_->survey.ended_in_trouble(clean_->survey.batches());
    failure_ = failure_of(*clean_, launcher_->command());
    if (fails) failure_ = {Status::inconclusive, clean_->end.reason, clean_->output()};
    if (!failure_) return;
  }
  failure_->status = Status::inconclusive;
  failure_->problem = "it fails once its epochs are shortened: " + failure_->problem;
}

std::unique_ptr<Execution> Subject::execute_reference(Plan plan) {
  auto run = execute(clean_scenario_, plan);
  const bool fails_alone =
      run->failed_rank() && !clean_->failed_rank() && !run->survey.ended_in_trouble(run->survey.batches());
  if (!fails_alone || !plan.fork || launcher_->command().python.empty()) return run;
  // An import that the server has now done ahead of it, such as one that starts CUDA, does not survive a fork.
  plan_.fork = plan.fork = false;
  return execute(clean_scenario_, plan);
}

/// One after the other, as two may not fit on a GPU, and the first shows whether the program can be forked.
void Subject::make_references() {
  Plan again = plan_;
  again.budget = {.batches = std::min(loop_.batches, loop_.steady + kWindowsOfRerun * loop_.window)};
  ++again.seed;
  references_[Role::rerun] = execute_reference(again);
  Plan rescaled = plan_;
  rescaled.budget = again.budget;
  rescaled.scale_factor = kQuarterScale;
  if (loop_.has_scaler) references_[Role::quarter_scale] = execute_reference(rescaled);
  Plan spoiling = plan_;
  spoiling.budget = again.budget;
  spoiling.spoils = true;
  if (clean_->mark("starved")) references_[Role::spoilt] = execute(clean_scenario_, spoiling);
}

const checker::CleanRun* Subject::learn() {
  std::call_once(learned_, [this] {
    try {
      unshortened_ ? find_a_way_to_shorten() : find_a_way_to_run();
      if (failure_) return;
      // Batches that went by before the loss was known count the second time.
      if (clean_->mark("missed-batches")) {
        auto second = execute_reference(plan_);
        if (second->survey.stepped) clean_ = std::move(second);
      }
      loop_ = checker::study_clean_run(clean_->history());
      if (!unshortened_) make_references();
      const Record record = record_of(clean_scenario_, *clean_, RunAs::standard_case);
      loop_ = checker::study_clean_run(record.history);
      if (!loop_.survey.last_trouble) return;
      if (auto traced = trace_origin(record, checker::check(record.scenario, record.history, &loop_)))
        references_[Role::traced] = std::move(traced);
    } catch (const std::exception& error) {
      failure_ = {Status::error, error.what()};
    }
  });
  return failure_ ? nullptr : &loop_;
}

Record Subject::record_of(const Scenario& scenario, const Execution& run, RunAs run_as) const {
  Record record{scenario, run.history(), {run.history_folder()}};
  record.scenario.trainer.ranks = run.history().ranks();
  if (!scenario.program.declares("ranks")) record.scenario.program.declared.emplace_back("ranks");
  record.history.set_header({.torch = run.torch_version,
                             .scenario = to_json(record.scenario),
                             .standard_case = run_as == RunAs::standard_case ? std::optional(true) : std::nullopt,
                             .gave_up = run.mark("gave-up"),
                             .framework = clean_->mark("framework"),
                             .uncompiled = uncompiled_});
  if (&run != clean_.get()) record.add_run(Role::clean, *clean_);
  for (const auto& [role, reference] : references_) record.add_run(role, *reference);
  // The first updates are the same in a short epoch.
  if (unshortened_ && unshortened_->references_.contains(Role::quarter_scale))
    record.add_run(Role::quarter_scale, *unshortened_->references_.at(Role::quarter_scale));
  return record;
}

std::unique_ptr<Execution> Subject::trace_origin(const Record& record, const Result& result) {
  const auto finding = std::ranges::find(result.findings, "nan-only-when-injected", &Finding::property);
  const auto traced = references_.find(Role::traced);
  // A run is the clean one up to its first fault, and so has the same NaN.
  if (finding == result.findings.end() ||
      (traced != references_.end() && traced->second->survey.last_trouble == finding->where.batch))
    return nullptr;
  Plan plan = plan_;
  plan.budget = {.batches = *finding->where.batch + 1};
  plan.trace_batch = finding->where.batch;
  return execute(record.scenario, plan);
}

Result Subject::refusal(const Scenario& scenario) const {
  const std::vector<std::string>& needs = scenario.program.needs;
  const bool is_excused =
      failure_->missing && !needs.empty() &&
      (*failure_->missing == scenario.program.command[0] || std::ranges::count(needs, *failure_->missing) > 0);
  if (is_excused)
    return checker::not_run(
        scenario, Status::skipped,
        fmt::format("it needs a {} with {}", scenario.program.command[0], fmt::join(needs, " and ")));
  Result result = checker::not_run(scenario, failure_->status, failure_->problem);
  result.output = failure_->output;
  for (PropertyResult& property : result.properties) {
    if (failure_->status == Status::inconclusive) property = {property.name, Verdict::inconclusive, failure_->problem};
  }
  return result;
}

void Subject::add_worsened(Record& record, const Plan& plan) {
  const std::vector<Fault>& faults = record.scenario.faults;
  // A metric that is summed over the ranks does not follow one rank's.
  if (faults.size() != 1 || !faults[0].rank.endless() || faults[0].rank.from > 0) return;
  Plan worse = plan;
  worse.worsens = true;
  const Selection& batches = faults[0].batch;
  const std::lock_guard lock(worsened_mutex_);
  auto& run =
      worsened_[fmt::format("{} {} {} {}", batches.listed, batches.from, batches.to.value_or(-1), plan.budget.batches)];
  if (!run) run = execute(record.scenario, worse);
  record.add_run(Role::worsened, *run);
}

/// A loop may test its weights only at an epoch's end or before a save, long after a case has its evidence.
bool Subject::rolls_back() {
  std::call_once(tried_poison_, [this] {
    Scenario poisoned = clean_scenario_;
    for (const FaultKind kind : {FaultKind::nan_loss, FaultKind::nan_grad})
      poisoned.faults.push_back({.kind = kind, .batch = {{loop_.steady}}});
    Plan plan = plan_;
    plan.budget = {.batches = loop_.batches + 1};
    rolls_back_ = execute_case(poisoned, plan)->survey.healed;
  });
  return rolls_back_;
}

/// A comment that sets one finding aside may bring out another of its cause, at a line with a comment of its own.
Result Subject::judge(Record& record) const {
  for (history::Header header = record.history.header();; record.history.set_header(header)) {
    Result result = checker::check(record.scenario, record.history, &loop_);
    if (!find_ignores(record.scenario.program.directory, result, header.ignores)) return result;
  }
}

void Subject::resolve_faults(Scenario& scenario) const {
  scenario.trainer.ranks = loop_.ranks;
  const auto peak =
      std::ranges::max(loop_.survey.ranks, {}, [](const auto& rank) { return rank.end.peak_bytes; }).end.peak_bytes;
  resolve_of_peak(scenario.faults, peak);
  resolve_grace(scenario.faults, loop_.window);
}

std::vector<std::string> Subject::log_operations(Scenario scenario, std::int64_t first, std::int64_t last) {
  // A script that fails by itself, as on a NaN in its first batch, is the very one to trace.
  if (learn() != nullptr) resolve_faults(scenario);
  if (!clean_) return {};
  if (failure_) scenario.faults.clear();
  Plan plan = plan_;
  plan.budget = {.batches = last + 1};
  plan.logs_from = first;
  const auto run = execute(scenario, plan);
  std::vector<std::string> logs;
  for (int rank = 0; rank < run->history().ranks(); ++rank) {
    if (auto log = run->mark(fmt::format("operations-{}", rank))) logs.push_back(std::move(*log));
  }
  return logs;
}

Judged Subject::run(Scenario scenario, RunAs run_as) {
  if (learn() == nullptr) return {refusal(scenario)};
  if (scenario.device == DeviceKind::cuda && !loop_.on_gpu)
    return {checker::not_run(scenario, Status::skipped, "it needs a GPU, and the script ran on the CPU")};
  // A model may fill its GPU. `misstep test` sees to that by its number of jobs.
  static std::mutex gpu;
  const auto alone =
      loop_.on_gpu && run_as != RunAs::standard_case ? std::unique_lock(gpu) : std::unique_lock<std::mutex>();
  resolve_faults(scenario);

  Plan plan = plan_;
  plan.budget = budget_for(scenario, run_as, loop_);
  std::unique_ptr<Execution> own =
      scenario.faults.empty() && !scenario.program.batches ? nullptr : execute_case(scenario, plan);
  const bool may_heal = own && own->end.cut && own->survey.poisoned_after && own->survey.batches() < loop_.batches &&
                        !scenario.program.batches && std::ranges::all_of(scenario.faults, passes);
  if (may_heal && rolls_back()) {
    plan.budget = {.batches = *own->survey.poisoned_after + loop_.batches};
    own = execute_case(scenario, plan);
  }
  const auto judge_run = [&](const Execution& run) {
    Record record = record_of(scenario, run, run_as);
    if (run.end.outcome == Outcome::crashed || run.end.outcome == Outcome::timeout ||
        (run.failed_rank() && !run.survey.last_trouble))
      record.output = run.output();
    if (run.survey.relaunched_at) add_restart(record, run, plan);
    if (scenario.program.against_ranks && scenario.faults.empty() && !unshortened_) add_other_ranks(record);
    if (run.survey.metrics_struck > 0) add_worsened(record, plan);
    Result result = judge(record);
    if (const auto traced = own ? trace_origin(record, result) : nullptr) {
      record.add_run(Role::traced, *traced);
      result = judge(record);
    }
    result.output = record.output;
    return Judged{std::move(result), std::move(record)};
  };
  Judged judged = judge_run(own ? *own : *clean_);
  // Only the program's own end tells whether ranks that are out of step hang.
  if (!own || !judged.result.ranks_out_of_step || loop_.end.cut || scenario.program.batches) return judged;
  plan.budget = whole_run(loop_);
  return judge_run(*execute(scenario, plan));
}

}  // namespace misstep::engine::program
