#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <system_error>

#include "harness/checker/checker.h"
#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/engine/interrupt.h"
#include "harness/explore/account.h"
#include "harness/explore/keys.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::cli {
namespace {

namespace fs = std::filesystem;

/// Every case's result is held until the report is written.
constexpr int kMostCases = 100000;
constexpr std::size_t kMostDoubtsTold = 3;

struct ExploreOptions {
  std::string path;
  SuiteOptions suite;
  OutputOptions output;
  std::optional<int> jobs;
  std::optional<int> cases;
  std::optional<int> from;
  std::optional<int> shrink;
  std::optional<std::string> out;
  std::vector<std::string> allowed;
  std::vector<std::string> kept;
};

void require_among(const std::vector<std::string>& names, const std::vector<std::string>& known,
                   const std::string& option, const std::string& cause) {
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0)
      throw InputError({option + " " + shell_word(name)}, cause, suggest(name, known));
  }
}

/// Throws InputError if a file that the command writes cannot be written, or is one that it reads.
void require_explore_targets(const ExploreOptions& options, const std::vector<explore::Space>& spaces) {
  std::vector<fs::path> taken;
  for (const explore::Space& space : spaces) taken.insert(taken.end(), space.files().begin(), space.files().end());
  if (std::error_code ignored; options.out && !fs::is_other(*options.out, ignored)) {
    require_writable(*options.out, "--out");
    if (std::ranges::any_of(taken, [&](const fs::path& file) { return fs::equivalent(file, *options.out, ignored); }))
      throw InputError({"--out " + shell_word(*options.out)}, "this command reads that file");
    taken.emplace_back(*options.out);
  }
  options.output.require_targets(taken);
}

/// A name that holds no other failure, so that an earlier search's is not lost.
fs::path default_failure_path(const fs::path& scenario_file, const std::string& text) {
  const fs::path folder = "misstep-out";
  fs::create_directories(folder);
  for (int copy = 1;; ++copy) {
    fs::path path = folder / fmt::format("{}-failure{}.json", scenario_file.stem().string(),
                                         copy > 1 ? fmt::format("-{}", copy) : "");
    std::ifstream existing(path);
    if (!fs::exists(path) || std::string(std::istreambuf_iterator<char>(existing), {}) == text) return path;
  }
}

/// Nothing, after a message, if it could not be written.
std::optional<std::string> write_failure_file(const ExploreOptions& options, const SuiteEntry& entry,
                                              const std::string& text) {
  try {
    const fs::path path = options.out ? fs::path(*options.out) : default_failure_path(entry.file, text);
    AtomicFile file(path);
    file.write(text);
    file.commit();
    return path.string();
  } catch (const std::system_error& error) {
    std::cerr << "error: " << printable(error.what()) << '\n';
    return std::nullopt;
  }
}

std::string command_for_case(const ExploreOptions& options, const SuiteEntry& entry, std::size_t number) {
  std::string command = "misstep explore " + path_word(entry.file.string());
  if (!entry.name_in_file.empty()) command += " --filter=" + shell_word(entry.name_in_file);
  for (const std::string& property : options.allowed) command += " --allow " + property;
  for (const std::string& key : options.kept) command += " --keep " + key;
  return fmt::format("{}{} --from {} --cases 1", command, typed_overrides(options.suite), number);
}

explore::SearchOptions search_options(const ExploreOptions& options) {
  const Selector selector = selector_of(options.suite);
  explore::SearchOptions search{.shard = static_cast<std::size_t>(selector.shard - 1),
                                .shards = static_cast<std::size_t>(selector.shards),
                                .allowed = options.allowed};
  if (options.from) search.first = *options.from;
  if (options.cases) search.cases = *options.cases;
  if (options.shrink) search.shrink_budget = *options.shrink;
  if (on_terminal())
    search.on_progress = [](const std::string& text) { std::cout << "\r\x1b[K" << text << std::flush; };
  return search;
}

/// Adds the search's runs to the report, and tells of those that did not pass.
void tell_trials(const ExploreOptions& options, const SuiteEntry& entry, explore::Exploration& found,
                 const std::optional<std::string>& out, reports::Report& report) {
  std::size_t doubts = 0;
  for (explore::NumberedTrial& trial : found.trials) {
    const Status status = trial.result.status;
    trial.result.name = fmt::format("{}[case={}]", entry.scenario.name, trial.number);
    reports::Entry& run =
        report.entries.emplace_back(reports::Entry{std::move(trial.scenario), std::move(trial.result), trial.seconds});
    run.replay = status == Status::failed && out ? "misstep run " + path_word(*out)
                                                 : command_for_case(options, entry, trial.number);
    run.file = entry.file.string();
    const bool is_told = status == Status::inconclusive ? ++doubts <= kMostDoubtsTold : status != Status::passed;
    if (is_told || options.output.verbose) std::cout << reports::headline(run, terminal_style());
    if ((is_told || options.output.verbose) && status != Status::skipped)
      std::cout << reports::story(run, terminal_style()) << '\n';
  }
}

int explore_scenarios(ExploreOptions& options) {
  const Stopwatch whole;
  require_among(options.allowed, checker::property_names(), "--allow", "unknown property");
  require_among(options.kept, explore::variable_keys(), "--keep", "the search does not vary this key");
  options.suite.paths = {options.path};
  const explore::SearchOptions search = search_options(options);
  // A shard is a share of each scenario's cases.
  const std::vector<SuiteEntry> suite =
      select(load_scenarios(options.suite), {options.suite.filters, options.suite.tags});
  std::vector<explore::Space> spaces;
  spaces.reserve(suite.size());
  for (const SuiteEntry& entry : suite) spaces.emplace_back(entry, overrides_of(options.suite), options.kept);
  require_explore_targets(options, spaces);
  if (suite.empty()) std::cerr << "nothing to explore: no scenario was found or selected\n";

  engine::Pool pool(engine::default_worker_program(),
                    std::min<std::size_t>(options.jobs.value_or(available_cores()), search.cases));
  if (const auto lack = options.suite.device == "cuda" ? pool.front().worker().lack_of_gpu() : std::nullopt)
    throw InputError({"--device cuda"}, *lack, "leave the option out to run on the CPU, where fp16 is real too");
  engine::catch_interrupts();

  reports::Report report{.misstep_version = MISSTEP_VERSION};
  std::vector<std::string> accounts;
  for (std::size_t i = 0; i < suite.size(); ++i) {
    explore::Exploration found = explore::search(pool, spaces[i], search);
    if (on_terminal()) std::cout << "\r\x1b[K";
    const auto out = found.failure ? write_failure_file(options, suite[i], found.failure->text) : std::nullopt;
    accounts.push_back(explore::account_as_json(spaces[i], found, out));
    std::cout << explore::describe_coverage(spaces[i], found) << '\n';
    if (found.failure) std::cout << explore::describe_failure(spaces[i], *found.failure) << '\n';
    tell_trials(options, suite[i], found, out, report);
    for (std::size_t left = i; found.interrupted && left < suite.size(); ++left)
      report.unfinished.push_back(suite[left].scenario.name);
    // There is one file to write a failure to.
    if (found.failure || found.interrupted) break;
  }
  report.additions.emplace_back("explore", fmt::format("[{}]", fmt::join(accounts, ", ")));
  report.torch_version = pool.torch_version();
  report.seconds = whole.seconds();
  std::cout << reports::summary(report, terminal_style()) << std::flush;
  return exit_code_of(report, options.output.write(report));
}

}  // namespace

Action explore_command(Arguments& arguments) {
  const auto options = std::make_shared<ExploreOptions>();
  arguments.positional("SCENARIO", options->path, "The scenario to start from");
  arguments.number("--cases", options->cases, 1, kMostCases, "Cases to try (default: 200)");
  arguments.option("--out", "FILE", options->out, "Write the shrunk failure here (default: under misstep-out/)");
  arguments.repeatable("--keep", "KEY", options->kept, "Never vary this key, such as trainer.ranks; may be repeated");
  arguments.repeatable("--allow", "PROPERTY", options->allowed, "Search past its violations; may be repeated");
  arguments.number("--from", options->from, 0, 1000000000, "The number of the first case (default: 0)");
  arguments.number("--shrink", options->shrink, 0, 1000000, "The most runs to spend on shrinking (default: 400)");
  options->output.declare(arguments);
  options->suite.declare_selection(arguments);
  options->suite.declare_overrides(arguments);
  declare_jobs(arguments, options->jobs);
  return [options] { return explore_scenarios(*options); };
}

}  // namespace misstep::cli
