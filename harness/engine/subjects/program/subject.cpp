#include "harness/engine/subjects/program/subject.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <utility>

#include "harness/checker/checker.h"
#include "harness/checker/script/judge.h"
#include "harness/engine/runner.h"

namespace misstep::engine::program {
namespace {

using checker::script::Study;

/// Long enough to meet an epoch's end, and a NaN that comes early by itself.
constexpr Horizon kCleanHorizon{.batches = 512, .updates = 3, .least_batches = 8, .seconds = 8};
constexpr double kEndlessSeconds = 5;

bool is_restart(const Fault& fault) { return fault.kind == FaultKind::restart; }

Scenario without_faults(Scenario scenario) {
  scenario.faults.clear();
  scenario.expect = {};
  scenario.program.batches.reset();
  return scenario;
}

/// The last batch of a killed run whose work was in the checkpoint that the next resumed from.
std::int64_t last_batch_kept(const Study& killed, const Study& resumed) {
  if (killed.main() == nullptr || resumed.main() == nullptr) return -1;
  std::int64_t last = -1;
  for (const checker::script::Span& span : killed.main()->spans) {
    const bool has_those_weights =
        span.update != nullptr && span.update->end &&
        span.update->end->state.weights.digest == resumed.main()->lane->start.state.weights.digest;
    const std::vector<std::int64_t>& saves = killed.trace.ranks[0].saves;
    if (has_those_weights && (saves.empty() || span.last <= saves.back())) last = span.last;
  }
  // Batches that were skipped without a step leave no state to go by.
  const auto save = std::ranges::lower_bound(killed.trace.ranks[0].saves, last);
  return last >= 0 && save != killed.trace.ranks[0].saves.end() ? *save : last;
}

/// A resumed program does not say which batch it is at, so no fault fires in it, and those that it rolled back are
/// undone.
std::vector<Fault> faults_up_to(std::vector<Fault> faults, std::int64_t last) {
  std::erase_if(faults, [&](const Fault& fault) {
    return is_restart(fault) ||
           (fault.batch.listed.empty() ? fault.batch.from : std::ranges::min(fault.batch.listed)) > last;
  });
  for (Fault& fault : faults) {
    std::erase_if(fault.batch.listed, [&](std::int64_t batch) { return batch > last; });
    fault.batch.to = std::min(fault.batch.to.value_or(last), last);
  }
  return faults;
}

std::string last_line(const std::string& output) {
  const std::string text = output.substr(0, output.find_last_not_of("\r\n") + 1);
  return text.substr(text.rfind('\n') + 1);
}

const Study* study_of(const std::unique_ptr<Execution>& run) { return run ? run->study.get() : nullptr; }

}  // namespace

std::shared_ptr<Subject> Subject::of(const Scenario& scenario) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Subject>> alive;
  const Program& program = scenario.program;
  const std::string key = fmt::format("{} {:?} {} {} {} {} {} {}", program.command, program.directory,
                                      program.declares("ranks") ? scenario.trainer.ranks : 0, scenario.seed,
                                      program.redirect, program.fork, program.hides_gpu, scenario.timeout);
  const std::lock_guard lock(mutex);
  std::shared_ptr<Subject> subject = alive[key].lock();
  if (!subject) alive[key] = subject = std::make_shared<Subject>(scenario);
  return subject;
}

Subject::Subject(const Scenario& scenario)
    : clean_scenario_(without_faults(scenario)),
      launcher_(scenario),
      plan_{.horizon = kCleanHorizon, .fork = scenario.program.fork, .seed = scenario.seed % (1U << 31U)} {}

std::unique_ptr<Execution> Subject::execute(const Scenario& scenario, Plan plan) {
  if (clean_) plan.learned = clean_->folder().string();
  return std::make_unique<Execution>(launcher_, scenario, plan, loop_.batches > 0 ? study_of(clean_) : nullptr);
}

/// Each attempt is nearer to the plain command than the last, so the failure that remains is the script's own.
void Subject::find_a_way_to_run() {
  std::optional<Failure> when_redirected;
  for (;;) {
    clean_.reset();
    clean_ = execute(clean_scenario_, plan_);
    failure_ = failure_of(*clean_, launcher_.command());
    if (!failure_ || failure_->status != Status::error || failure_->missing) return;
    if (plan_.pretend && clean_->mark("pretended")) {
      plan_.pretend = false;
      when_redirected = failure_;
    } else if (plan_.fork && !launcher_.command().python.empty()) {
      plan_.fork = false;
    } else {
      // A script that insists on a GPU now says only that, which hides why the redirection did not do.
      if (when_redirected && last_line(when_redirected->output) != last_line(failure_->output))
        failure_->problem += "; with CUDA redirected to the CPU it ended with: " + last_line(when_redirected->output);
      return;
    }
  }
}

void Subject::make_references() {
  Plan again = plan_;
  again.horizon = {.batches = std::min(loop_.batches, loop_.steady + 3 * loop_.window)};
  Plan rescaled = again;
  rescaled.scale_factor = 0.25;
  again.seed += 1;
  auto rescaling =
      std::async(std::launch::async, [&] { return loop_.has_scaler ? execute(clean_scenario_, rescaled) : nullptr; });
  rerun_ = execute(clean_scenario_, again);
  rescaled_ = rescaling.get();
}

const checker::script::Loop* Subject::learn() {
  std::call_once(learned_, [this] {
    try {
      find_a_way_to_run();
      if (failure_) return;
      // Batches that went by before the loss was known count the second time.
      if (clean_->mark("missed-batches")) {
        auto second = execute(clean_scenario_, plan_);
        if (second->study->main() != nullptr) clean_ = std::move(second);
      }
      loop_ = checker::script::learn_loop(*clean_->study);
      trace_origin(clean_scenario_, *clean_);
      make_references();
    } catch (const std::runtime_error& error) {
      failure_ = {Status::error, error.what()};
    }
  });
  return failure_ ? nullptr : &loop_;
}

void Subject::trace_origin(const Scenario& scenario, Execution& run) {
  const Result result = checker::script::judge(scenario, *run.study, {.clean = study_of(clean_)});
  const auto finding = std::ranges::find(result.findings, "nan-only-when-injected", &Finding::property);
  if (finding == result.findings.end()) return;
  const int rank = *finding->where.rank;
  const std::int64_t batch = *finding->where.batch;
  const checker::script::BatchTrace* known =
      &run != clean_.get() ? clean_->study->trace.ranks[rank].find(batch) : nullptr;
  std::unique_ptr<Execution> traced;
  if (known == nullptr || !known->nonfinite) {
    Plan plan = plan_;
    plan.horizon = {.batches = batch + 1};
    plan.trace_batch = batch;
    traced = execute(scenario, plan);
    known = rank < std::ssize(traced->study->trace.ranks) ? traced->study->trace.ranks[rank].find(batch) : nullptr;
  }
  if (known != nullptr && known->nonfinite) run.study->trace.ranks[rank].batches[batch].nonfinite = known->nonfinite;
}

Horizon Subject::horizon_for(const Scenario& scenario, Reach reach) const {
  if (scenario.program.batches) return {.batches = *scenario.program.batches};
  const std::int64_t window = loop_.window;
  // Skipped batches may make a run longer than the clean one.
  Horizon horizon{.batches = reach == Reach::whole && !loop_.cut ? 2 * loop_.batches + 16 : 0};
  for (const Fault& fault : scenario.faults) {
    horizon.least_batches =
        std::max(horizon.least_batches, fault.batch.highest() + std::max<std::int64_t>(4 * window + 1, 6));
    if (is_restart(fault)) horizon.least_batches = std::max(horizon.least_batches, loop_.batches + 1);
    if (!fault.batch.listed.empty() || fault.batch.to) continue;
    const std::int64_t patience =
        scenario.program.declares("patience") && scenario.trainer.patience ? scenario.trainer.patience->limit + 2 : 0;
    horizon.least_batches =
        std::max(horizon.least_batches, fault.batch.from + std::max<std::int64_t>(patience * window, 12));
    horizon.batches = std::max(horizon.batches, fault.batch.from + std::max<std::int64_t>(128, 32 * window));
    horizon.seconds = kEndlessSeconds;
  }
  horizon.batches = std::max(horizon.batches, horizon.least_batches);
  return horizon;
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

Result Subject::run(Scenario scenario, Reach reach, const std::optional<std::filesystem::path>& history) {
  if (learn() == nullptr) return refusal(scenario);
  if (scenario.device == DeviceKind::cuda && !loop_.on_gpu)
    return checker::not_run(scenario, Status::skipped, "it needs a GPU, and the script ran on the CPU");
  scenario.trainer.ranks = loop_.ranks;
  checker::script::References references{study_of(clean_), study_of(rerun_), study_of(rescaled_)};
  for (Fault& fault : scenario.faults) {
    if (!fault.of_peak) continue;
    const auto peak = std::ranges::max(clean_->study->trace.ranks, {}, [](const auto& rank) {
                        return rank.end.peak_bytes;
                      }).end.peak_bytes;
    fault.bytes = {static_cast<std::int64_t>(
        std::clamp(std::ceil(*std::exchange(fault.of_peak, std::nullopt) * static_cast<double>(peak)), 1.0, 1e15))};
  }

  Plan plan = plan_;
  plan.horizon = horizon_for(scenario, reach);
  const std::unique_ptr<Execution> own =
      scenario.faults.empty() && !scenario.program.batches ? nullptr : execute(scenario, plan);
  if (own) trace_origin(scenario, *own);
  const Execution& run = own ? *own : *clean_;
  if (history) copy_whole(run.history(), *history);
  if (const auto reason = run.mark("gave-up")) return checker::not_run(scenario, Status::inconclusive, *reason);

  std::unique_ptr<Execution> resumed;
  std::unique_ptr<Execution> unbroken;
  if (run.study->trace.fired(FaultKind::restart)) {
    Plan second_life = plan;
    second_life.resumes = run.folder();
    // A real restart draws new seeds too.
    second_life.seed += 2;
    resumed = execute(without_faults(scenario), second_life);
    Scenario lasting = scenario;
    lasting.faults = faults_up_to(scenario.faults, last_batch_kept(*run.study, *resumed->study));
    if (!lasting.faults.empty()) unbroken = execute(lasting, plan);
    references.resumed = study_of(resumed);
    references.unbroken = study_of(unbroken);
  }
  Result result = checker::script::judge(scenario, *run.study, references);
  if (result.outcome == Outcome::crashed || result.outcome == Outcome::timeout)
    result.output = (resumed ? *resumed : run).output();
  return result;
}

}  // namespace misstep::engine::program
