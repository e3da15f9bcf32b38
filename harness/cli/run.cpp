#include <fmt/format.h>

#include <cctype>
#include <iostream>
#include <set>

#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/engine/interrupt.h"
#include "harness/engine/pool.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

namespace fs = std::filesystem;

struct RunOptions {
  SuiteOptions suite;
  OutputOptions output;
  std::optional<int> jobs;
  std::optional<std::string> history;
  bool tape = false;
};

/// A file name for each scenario. A name may hold anything, and must not lead out of the folder.
std::vector<std::optional<engine::Keep>> plan_kept_files(const std::vector<SuiteEntry>& suite,
                                                         const RunOptions& options) {
  std::vector<std::optional<engine::Keep>> plans(suite.size());
  if (!options.history) return plans;
  std::error_code error;
  fs::create_directories(*options.history, error);
  if (error)
    throw InputError({"--history " + shell_word(*options.history)}, "cannot make this folder: " + error.message());

  std::set<std::string> taken;
  for (std::size_t i = 0; i < suite.size(); ++i) {
    std::string stem = suite[i].scenario.name.substr(0, 180);
    std::ranges::replace_if(stem, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
    std::string unique = stem;
    for (int copy = 2; !taken.insert(unique).second; ++copy) unique = fmt::format("{}-{}", stem, copy);
    plans[i] = {fs::path(*options.history) / unique, options.tape};
  }
  if (!plans.empty()) require_writable(plans[0]->history(), "--history");
  return plans;
}

void require_gpu(engine::Runner& runner) {
  if (const auto lack = runner.worker().lack_of_gpu()) {
    throw InputError({"--device cuda"}, *lack, "leave the option out to run on the CPU, where fp16 is real too");
  }
}

int run(const RunOptions& options) {
  const Stopwatch whole;
  const Selector selector = selector_of(options.suite);
  std::vector<SuiteEntry> all = load_scenarios(options.suite);
  std::vector<fs::path> inputs;
  for (const SuiteEntry& entry : all) {
    if (inputs.empty() || inputs.back() != entry.file) inputs.push_back(entry.file);
    if (entry.scenario.workload.data) inputs.emplace_back(*entry.scenario.workload.data);
  }
  const std::size_t found = all.size();
  const std::vector<SuiteEntry> suite = select(std::move(all), selector);

  engine::Pool pool(engine::default_worker_program(),
                    std::min<std::size_t>(options.jobs.value_or(available_cores()), suite.size()));
  if (options.suite.device == "cuda") require_gpu(pool.front());
  std::vector<std::string> names;
  names.reserve(suite.size());
  for (const SuiteEntry& entry : suite) names.push_back(entry.scenario.name);
  const auto kept = plan_kept_files(suite, options);
  engine::catch_interrupts();
  Output output(options.output, names, inputs);
  if (suite.empty()) {
    std::cerr << "nothing to run: "
              << (found == 0 ? "no scenario file was found"
                             : fmt::format("--filter, --tag and --shard leave none of {}",
                                           counted(static_cast<std::int64_t>(found), "scenario")))
              << '\n';
  }

  pool.for_each(suite.size(), [&](engine::Runner& runner, std::size_t index) {
    const Stopwatch watch;
    reports::Entry entry{suite[index].scenario, runner.run(suite[index].scenario, kept[index])};
    entry.seconds = watch.seconds();
    entry.replay = command_to_repeat(suite[index], options.suite);
    if (kept[index] && fs::exists(kept[index]->history())) entry.history = kept[index]->history().string();
    output.add(index, std::move(entry));
  });
  return output.finish(pool.torch_version(), whole.seconds());
}

}  // namespace

Action run_command(Arguments& arguments) {
  const auto options = std::make_shared<RunOptions>();
  arguments.positionals("PATH", options->suite.paths, "Scenario files and folders (default: the shipped suite)");
  options->output.declare(arguments);
  options->suite.declare_selection(arguments);
  options->suite.declare_overrides(arguments);
  declare_jobs(arguments, options->jobs);
  arguments.option("--history", "DIR", options->history, "Keep histories and checkpoints here");
  arguments.flag("--tape", options->tape, "Also keep a tape of each rank, to run it alone under gdb");
  arguments.needs("--tape", "--history");
  return [options] { return run(*options); };
}

}  // namespace misstep::cli
