#include <fmt/format.h>

#include <iostream>

#include "harness/checker/checker.h"
#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/progress.h"
#include "harness/cli/suite_options.h"
#include "harness/cli/tolerance.h"
#include "harness/engine/interrupt.h"
#include "harness/engine/memory.h"
#include "harness/engine/pool.h"
#include "harness/engine/subjects/program/policy_block.h"
#include "harness/engine/subjects/program/protection.h"
#include "harness/engine/subjects/program/standard.h"
#include "harness/engine/subjects/program/test_plan.h"
#include "harness/scenario/inheritance.h"
#include "harness/scenario/most_ranks.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/secrets.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"
#include "reports/program.h"

namespace misstep::cli {
namespace {

/// Each case holds a copy of the model, and has all of the script's threads.
constexpr int kMostJobsByDefault = 4;
/// A case may need more than the clean run did: a skipped batch's graph, or a copy to roll back to.
constexpr double kMemoryOfCaseOverClean = 1.5;

struct TestOptions {
  std::vector<std::string> command;
  SuiteOptions suite;
  OutputOptions output;
  Tolerance tolerance;
  std::vector<std::string> cases;
  std::optional<int> ranks;
  std::optional<int> against_ranks;
  std::optional<int> jobs;
  std::vector<std::string> resume;  ///< A list, because the parser takes an empty optional value for none.
  std::optional<std::string> history;
  bool fresh = false;
  bool protect = false;
  std::optional<std::string> loss;
  std::vector<std::string> local;
};

Node list_of(const std::vector<std::string>& words, const Place& place) {
  Node list{.value = Node::List{}, .place = place};
  for (const std::string& word : words) list.children.push_back({.value = word, .place = place});
  return list;
}

/// The scenario that every case is laid over, read as one from a file would be.
Scenario base_scenario(const TestOptions& options) {
  const Place place{"the command"};
  Node document{.value = Node::Object{}, .place = place};
  merge_at(document, "command", place, list_of(options.command, place));
  if (!options.resume.empty()) {
    const Place resume{"--resume " + shell_word(options.resume.back())};
    merge_at(document, "resume", resume, list_of(shell_words(options.resume.back(), resume), resume));
  }
  if (options.ranks)
    merge_at(document, "trainer.ranks", place, {.value = static_cast<std::uint64_t>(*options.ranks), .place = place});
  if (options.against_ranks) {
    const Place against{"--against-ranks"};
    merge_at(document, "against_ranks", against,
             {.value = static_cast<std::uint64_t>(*options.against_ranks), .place = against});
  }
  if (options.fresh) merge_at(document, "fork", place, {.value = false, .place = place});
  if (options.protect) merge_at(document, "protect", place, {.value = true, .place = place});
  if (options.loss) {
    const Place loss{"--loss " + shell_word(*options.loss)};
    merge_at(document, "loss", loss, {.value = *options.loss, .place = loss});
  }
  if (!options.local.empty()) merge_at(document, "local", {"--local"}, list_of(options.local, {"--local"}));
  document = expand(document, overrides_of(options.suite)).front().document;
  if (const Node* faults = document.find("faults"))
    throw InputError(faults->place, "`test` chooses its own faults", "name yours with --case, or write a scenario");
  if (const Node* shorten = document.find("shorten"))
    throw InputError(shorten->place, "`test` shortens the epochs where it needs to",
                     "end a --case with /short, or write a scenario");
  Scenario scenario = read_scenario(document);
  check_scenario(scenario, document, checker::property_names());
  return scenario;
}

std::string command_to_repeat_case(const TestOptions& options, const std::string& name) {
  std::string words = "misstep test --case " + shell_word(name);
  if (options.ranks) words += fmt::format(" --ranks {}", *options.ranks);
  if (options.against_ranks) words += fmt::format(" --against-ranks {}", *options.against_ranks);
  if (!options.resume.empty()) words += " --resume " + shell_word(hide_secrets(options.resume.back()));
  if (options.loss) words += " --loss " + shell_word(*options.loss);
  for (const std::string& pattern : options.local) words += " --local " + shell_word(pattern);
  if (options.fresh) words += " --fresh";
  if (options.protect) words += " --protect";
  words += typed_overrides(options.suite) + options.tolerance.as_typed() + " --";
  for (const std::string& word : hide_secrets(options.command)) words += " " + shell_word(word);
  return words;
}

std::vector<SuiteEntry> scenarios_of(const std::vector<std::string>& names, const Scenario& base) {
  std::vector<SuiteEntry> suite;
  for (const std::string& name : names) {
    Scenario& scenario = suite.emplace_back(base).scenario;
    scenario.name = name;
    scenario.program.shorten = name.ends_with(engine::program::kShortened);
    scenario.faults = engine::program::faults_of_case(name, "--case " + shell_word(name));
    const bool is_resharded = name.ends_with(engine::program::kResharded);
    if (is_resharded && !base.program.against_ranks)
      throw InputError({"--case " + shell_word(name)}, "it needs --against-ranks, to say how many ranks resume");
    if (!is_resharded && !scenario.faults.empty()) scenario.program.against_ranks.reset();
    for (const Fault& fault : scenario.faults) scenario.tags.emplace_back(name_of(fault.kind));
  }
  return suite;
}

/// The words of the command that are files, which no report may replace.
std::vector<std::filesystem::path> files_in(const std::vector<std::string>& command) {
  std::vector<std::filesystem::path> files;
  std::error_code ignored;
  std::ranges::copy_if(command, std::back_inserter(files),
                       [&](const std::string& word) { return std::filesystem::is_regular_file(word, ignored); });
  return files;
}

int default_jobs(const engine::program::Subject& subject, const checker::CleanRun& loop) {
  // Cases on a GPU would have to share its memory.
  if (loop.on_gpu) return 1;
  const double each =
      kMemoryOfCaseOverClean * static_cast<double>(std::max<std::int64_t>(subject.peak_memory_bytes(), 1));
  const double most = std::min(available_cores(), kMostJobsByDefault);
  return static_cast<int>(std::clamp(static_cast<double>(engine::spare_memory_bytes()) / each, 1.0, most));
}

/// Returns them as the checker left them, before any baseline.
std::vector<engine::program::Judged> run_cases(const TestOptions& options, engine::program::Subject& subject,
                                               const std::vector<SuiteEntry>& suite, int jobs,
                                               reports::Report& report) {
  if (suite.empty()) return {};
  if (!engine::interrupted() && subject.learn() != nullptr) {
    const Progress progress("preparing the cases");
    subject.prepare_for(suite.size());
  }
  std::vector<Finding> earlier;
  for (const reports::Entry& entry : report.entries)
    std::ranges::copy(entry.result.findings, std::back_inserter(earlier));
  const auto kept = plan_kept_files(suite, options.history, /*tapes=*/false);
  std::vector<std::optional<reports::Entry>> entries(suite.size());
  std::vector<engine::program::Judged> cases(suite.size());
  Progress progress("cases", suite.size(), subject.seconds_of_rerun(), jobs);
  engine::Pool({}, std::min<std::size_t>(jobs, suite.size()))
      .for_each(suite.size(), [&](engine::Runner& /*runner*/, std::size_t index) {
        const Stopwatch watch;
        reports::Entry entry{suite[index].scenario};
        const auto history = kept[index] ? std::optional(kept[index]->history()) : std::nullopt;
        try {
          cases[index] = subject.run(entry.scenario, engine::program::RunAs::standard_case);
          if (history && cases[index].record) engine::write_whole(cases[index].record->history, *history);
        } catch (const std::exception& error) {
          cases[index] = {checker::not_run(entry.scenario, Status::error, error.what())};
        }
        entry.result = cases[index].result;
        if (entry.scenario.program.shorten)
          engine::program::set_beside_unshortened(entry.result, earlier, !options.cases.empty());
        options.tolerance.apply(entry.result, /*by_kind=*/true);
        entry.seconds = watch.seconds();
        entry.replay = command_to_repeat_case(options, entry.scenario.name);
        if (history && std::filesystem::exists(*history)) entry.history = history->string();
        progress.part_done(entry.seconds);
        entries[index] = std::move(entry);
      });
  for (std::size_t i = 0; i < suite.size(); ++i) {
    entries[i] ? report.entries.push_back(std::move(*entries[i])) : report.unfinished.push_back(suite[i].scenario.name);
  }
  std::erase_if(cases, [](const engine::program::Judged& judged) { return !judged.record; });
  return cases;
}

void try_protection(const engine::program::TestPlan& plan, int jobs, reports::Report& report) {
  std::vector<engine::program::CaseResult> cases;
  cases.reserve(report.entries.size());
  for (reports::Entry& entry : report.entries) cases.push_back({&entry.scenario, &entry.result});
  const Progress progress("trying `misstep protect` on the findings");
  engine::program::try_protection(plan, cases, jobs);
}

int test(TestOptions& options) {
  const Stopwatch whole;
  const Scenario base = base_scenario(options);
  const Selector selector = selector_of(options.suite);
  std::vector<SuiteEntry> suite = scenarios_of(options.cases, base);
  options.tolerance.load_baseline();
  options.output.require_targets(files_in(options.command));
  plan_kept_files(scenarios_of({engine::program::kCleanCase}, base), options.history, /*tapes=*/false);
  engine::catch_interrupts();
  engine::program::TestPlan plan;

  reports::Report report{.misstep_version = MISSTEP_VERSION};
  const checker::CleanRun* loop = nullptr;
  reports::PolicyBlock policy;
  try {
    {
      const Progress progress("learning the loop");
      plan.learn(base, options.cases, !options.resume.empty());
    }
    loop = plan.loop ? &*plan.loop : nullptr;
    suite = scenarios_of(plan.cases, base);
    if (loop != nullptr) {
      std::cout << reports::describe_loop(base.program.command, *loop) << std::flush;
      suite = select(std::move(suite), selector);
    }
    const int jobs = options.jobs.value_or(loop != nullptr ? default_jobs(*plan.subject, *loop) : 1);
    const auto shortened =
        std::ranges::stable_partition(suite, [](const SuiteEntry& entry) { return !entry.scenario.program.shorten; });
    const auto cases = run_cases(options, *plan.subject, {suite.begin(), shortened.begin()}, jobs, report);
    if (!shortened.empty()) run_cases(options, *plan.shortened, {shortened.begin(), shortened.end()}, jobs, report);
    if (loop != nullptr) policy = engine::program::agree_on_policy(cases, *loop);
    if (loop != nullptr && !base.program.protect && !engine::interrupted()) try_protection(plan, jobs, report);
    reports::add_program_keys(loop, policy, report);
  } catch (const engine::Interrupted&) {
    report.unfinished = {engine::program::kCleanCase};
  }
  if (plan.subject) report.torch_version = plan.subject->torch_version();
  report.seconds = whole.seconds();
  std::cout << reports::describe_cases(report, loop, policy, options.output.verbose, terminal_style()) << std::flush;
  return exit_code_of(report, options.output.write(report));
}

}  // namespace

Action test_command(Arguments& arguments) {
  const auto options = std::make_shared<TestOptions>();
  arguments.trailing_command(options->command);
  arguments.number("--ranks", options->ranks, 1, kMostRanksInRun, "Start so many ranks, as torchrun would");
  arguments.number("--against-ranks", options->against_ranks, 1, kMostRanksInRun,
                   "Also check that so many ranks make the same updates, and can resume");
  arguments.repeatable("--resume", "ARGS", options->resume,
                       "Also kill the script, and start it again with these arguments");
  arguments.repeatable("--case", "NAME", options->cases, "Only this case, such as nan_loss@5; may be repeated");
  arguments.option("--loss", "FILE:LINE", options->loss, "Where the loss is made, if misstep names another line");
  arguments.repeatable("--local", "PATTERN", options->local,
                       "Parameters that are a rank's own, such as '*.experts.*'; may be repeated");
  options->tolerance.declare(arguments);
  options->output.declare(arguments);
  options->suite.declare_selection(arguments);
  options->suite.declare_overrides(arguments);
  declare_jobs(arguments, options->jobs);
  arguments.option("--history", "DIR", options->history, "Keep the cases' histories here");
  arguments.flag("--fresh", options->fresh, "Start a new process for each case, and fork none");
  arguments.flag("--protect", options->protect, "Test the script as it runs under `misstep protect`");
  return [options] { return test(*options); };
}

}  // namespace misstep::cli
