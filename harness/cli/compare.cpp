#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <mutex>

#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/compare/comparison.h"
#include "harness/compare/line_up.h"
#include "harness/compare/trace.h"
#include "harness/engine/interrupt.h"
#include "harness/engine/pool.h"
#include "harness/engine/scratch.h"
#include "harness/engine/subjects/program/subject.h"
#include "harness/support/installation.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"
#include "reports/cases.h"
#include "reports/side_by_side.h"

namespace misstep::cli {
namespace {

struct CompareOptions {
  SuiteOptions suite;
  OutputOptions output;
  std::optional<int> jobs;
  std::optional<std::string> presets;
  bool equivalent = false;
  bool trace = false;
};

std::vector<compare::Heat> heats_of(const CompareOptions& options) {
  std::vector<std::filesystem::path> paths(options.suite.paths.begin(), options.suite.paths.end());
  const auto names = options.presets ? compare::parse_presets(*options.presets) : std::vector<std::string>{};
  if (paths.empty() && names.size() > 1)
    paths.push_back(
        std::filesystem::weakly_canonical(installation_prefix() / "share/misstep/scenarios/presets/_standard"));
  return compare::line_up(paths, overrides_of(options.suite), selector_of(options.suite), names);
}

/// Runs the contenders, and keeps their histories until they have been compared.
class Contest {
 public:
  explicit Contest(const CompareOptions& options) : options_(options), heats_(heats_of(options)) {
    std::vector<std::filesystem::path> inputs;
    for (const compare::Heat& heat : heats_) {
      for (const compare::Contender& contender : heat.contenders) {
        contenders_.push_back(&contender);
        inputs.push_back(contender.entry.file);
        if (options.trace && contender.entry.scenario.program)
          programs_.push_back(engine::program::Subject::of(contender.entry.scenario));
        if (const auto& data = contender.entry.scenario.workload.data) inputs.emplace_back(*data);
      }
    }
    options.output.require_targets(inputs);
    entries_.resize(contenders_.size());
  }

  reports::Report hold() {
    const Stopwatch whole;
    engine::Pool pool(engine::default_worker_program(),
                      std::min<std::size_t>(options_.jobs.value_or(available_cores()), contenders_.size()));
    const auto is_built_in = [](const compare::Contender* one) { return !one->entry.scenario.program; };
    if (options_.suite.device == "cuda" && std::ranges::any_of(contenders_, is_built_in)) {
      if (const auto lack = pool.front().worker().lack_of_gpu()) throw InputError({"--device cuda"}, *lack);
    }
    engine::catch_interrupts();
    show_progress(0);
    pool.for_each(contenders_.size(), [&](engine::Runner& runner, std::size_t index) {
      entries_[index] = run_one(runner, index);
      show_progress(1);
    });
    if (on_terminal()) std::cout << "\r\x1b[K";

    reports::Report report{.misstep_version = MISSTEP_VERSION,
                           .torch_version = pool.torch_version(),
                           .must_be_equivalent = options_.equivalent};
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (entries_[i]) report.entries.push_back(std::move(*entries_[i]));
      if (!entries_[i]) report.unfinished.push_back(contenders_[i]->entry.scenario.name);
    }
    if (report.unfinished.empty()) add_comparisons(report);
    report.seconds = whole.seconds();
    return report;
  }

 private:
  [[nodiscard]] engine::Keep kept(std::size_t index) const { return {folder_.path() / std::to_string(index)}; }

  reports::Entry run_one(engine::Runner& runner, std::size_t index) const {
    const compare::Contender& contender = *contenders_[index];
    const Scenario& scenario = contender.entry.scenario;
    SuiteOptions alone = options_.suite;
    if (!contender.assignment.empty()) alone.sets.push_back(contender.assignment);
    reports::Entry entry{.scenario = scenario,
                         .replay = command_to_repeat(contender.entry, alone),
                         .file = contender.entry.file.string()};
    try {
      // Loading LibTorch would count against whichever run came first.
      if (!scenario.program) runner.worker();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run fails alike, and reports it.
    }
    const Stopwatch watch;
    entry.result = runner.run(scenario, kept(index));
    entry.seconds = watch.seconds();
    return entry;
  }

  void add_comparisons(reports::Report& report) const {
    std::size_t index = 0;
    for (const compare::Heat& heat : heats_) {
      std::vector<compare::Subject> subjects;
      for (const compare::Contender& contender : heat.contenders) {
        const reports::Entry& entry = report.entries[index];
        subjects.push_back({contender.label, index, entry.scenario, entry.result, kept(index).history()});
        ++index;
      }
      report.comparisons.push_back(compare::compare(heat.name, subjects));
      add_traces(subjects, report.comparisons.back());
    }
  }

  /// The allowance for rounding can hide another operation, so an equivalent pair is traced unasked.
  void add_traces(const std::vector<compare::Subject>& subjects, compare::Comparison& comparison) const {
    const auto log = [](const compare::Subject& subject, std::int64_t first, std::int64_t last) {
      return engine::program::Subject::of(subject.scenario)->log_operations(subject.scenario, first, last);
    };
    for (std::size_t i = 0; i < comparison.pairs.size(); ++i) {
      compare::Pair& pair = comparison.pairs[i];
      if (!options_.trace && pair.verdict != compare::Likeness::equivalent) continue;
      try {
        compare::trace_pair(subjects[0], subjects[i + 1], log, pair);
      } catch (const engine::Interrupted&) {
        compare::give_up_trace(subjects[0], subjects[i + 1], "the trace was interrupted", pair);
      } catch (const std::exception& error) {
        compare::give_up_trace(subjects[0], subjects[i + 1], fmt::format("the trace failed: {}", error.what()), pair);
      }
      if (!options_.trace && pair.verdict == compare::Likeness::equivalent) pair.trace.reset();
    }
  }

  void show_progress(std::size_t newly_done) {
    const std::lock_guard lock(mutex_);
    done_ += newly_done;
    if (on_terminal()) std::cout << fmt::format("\rrunning: {} of {} done", done_, entries_.size()) << std::flush;
  }

  const CompareOptions& options_;
  std::vector<compare::Heat> heats_;
  std::vector<const compare::Contender*> contenders_;
  std::vector<std::optional<reports::Entry>> entries_;
  std::vector<std::shared_ptr<engine::program::Subject>> programs_;  ///< So that a trace need not learn them again.
  engine::ScratchFolder folder_;
  std::mutex mutex_;
  std::size_t done_ = 0;
};

int compare_runs(const CompareOptions& options) {
  reports::Report report = Contest(options).hold();
  const compare::Likeness verdict = verdict_of(report.comparisons);
  report.additions = {{"equivalent", verdict == compare::Likeness::inconclusive ? "null"
                                     : verdict == compare::Likeness::equivalent ? "true"
                                                                                : "false"},
                      {"comparisons", reports::comparisons_json(report)}};

  const std::vector<reports::Case> cases = reports::cases_of(report);
  for (const reports::Case& test : cases) {
    if (test.entry == nullptr || (test.status == Status::passed && !options.output.verbose)) continue;
    std::cout << reports::headline(*test.entry, terminal_style()) << reports::story(*test.entry, terminal_style())
              << '\n';
  }
  std::cout << (report.unfinished.empty() ? reports::side_by_side(report) : "interrupted: nothing was compared\n")
            << std::flush;

  const bool written = options.output.write(report);
  if (options.equivalent && verdict == compare::Likeness::different) return kFailed;
  const auto passed = [](const reports::Case& test) { return test.status == Status::passed; };
  return written && std::ranges::all_of(cases, passed) ? kPassed : kInconclusive;
}

}  // namespace

Action compare_command(Arguments& arguments) {
  const auto options = std::make_shared<CompareOptions>();
  arguments.positionals("PATH", options->suite.paths, "Scenario files and folders; each is compared with the first");
  arguments.option("--presets", "A,B|all", options->presets,
                   "Run each scenario under these presets (default scenarios: the standard faults)");
  arguments.flag("--equivalent", options->equivalent, "Fail unless the updates agree, but for rounding");
  arguments.flag("--trace", options->trace, "Name the first operation at which two scripts part");
  options->output.declare(arguments);
  options->suite.declare_selection(arguments);
  options->suite.declare_overrides(arguments);
  declare_jobs(arguments, options->jobs);
  return [options] { return compare_runs(*options); };
}

}  // namespace misstep::cli
