#include <fmt/format.h>

#include <iostream>

#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/cli/tolerance.h"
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
  Tolerance tolerance;
  std::optional<int> jobs;
  std::optional<std::string> history;
  bool tape = false;
};

void require_gpu(engine::Runner& runner) {
  if (const auto lack = runner.worker().lack_of_gpu()) {
    throw InputError({"--device cuda"}, *lack, "leave the option out to run on the CPU, where fp16 is real too");
  }
}

int run(RunOptions& options) {
  const Stopwatch whole;
  options.tolerance.load_baseline();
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
  const auto kept = plan_kept_files(suite, options.history, options.tape);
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
    options.tolerance.apply(entry.result, /*by_kind=*/false);
    entry.file = suite[index].file.string();
    entry.replay = command_to_repeat(suite[index], options.suite) + options.tolerance.as_typed();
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
  options->tolerance.declare(arguments);
  options->suite.declare_selection(arguments);
  options->suite.declare_overrides(arguments);
  declare_jobs(arguments, options->jobs);
  arguments.option("--history", "DIR", options->history, "Keep histories and checkpoints here");
  arguments.flag("--tape", options->tape, "Also keep a tape of each rank, to run it alone under gdb");
  arguments.needs("--tape", "--history");
  return [options] { return run(*options); };
}

}  // namespace misstep::cli
