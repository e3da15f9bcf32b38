#include "harness/capsule/replay.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <memory>
#include <set>

#include "harness/capsule/own_reports.h"
#include "harness/capsule/stored_report.h"
#include "harness/checker/checker.h"
#include "harness/cli/commands.h"
#include "harness/cli/output.h"
#include "harness/cli/suite_options.h"
#include "harness/engine/interrupt.h"
#include "harness/engine/scratch.h"
#include "harness/engine/subjects/builtin/worker.h"
#include "harness/support/secrets.h"
#include "harness/support/stopwatch.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kReplaySeconds = 600;
constexpr const char* kWithinReport = "MISSTEP_REPLAYING_REPORT";

struct ReplayOptions {
  std::string path;
  std::vector<std::string> command;
  std::vector<std::string> filters;
  std::optional<int> timeout;
  bool debug = false;
  OutputOptions output;
};

/// A folder stands for the one capsule in it.
fs::path file_to_replay(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) {
    throw InputError({shell_word(path.string())}, error ? error.message() : "there is no such file",
                     suggest_path(path));
  }
  if (fs::is_regular_file(path)) return path;
  if (!fs::is_directory(path)) throw InputError({path.string()}, "this is neither a capsule nor a report");
  std::vector<fs::path> capsules;
  for (const auto& entry : fs::directory_iterator(path, error)) {
    if (fnmatch("capsule*.safetensors", entry.path().filename().c_str(), 0) == 0) capsules.push_back(entry.path());
  }
  if (capsules.size() == 1) return capsules[0];
  throw InputError({path.string()}, "this folder holds " + counted(std::ssize(capsules), "capsule"),
                   capsules.empty() ? "" : "name one, such as " + shell_word(std::ranges::max(capsules).string()));
}

/// A safetensors file starts with a length, whose high bytes are zero, and no JSON has such a byte.
bool looks_like_capsule(const fs::path& path) {
  std::array<char, 8> start{};
  std::ifstream file(path, std::ios::binary);
  file.read(start.data(), start.size());
  const bool has_zero = std::count(start.begin(), start.begin() + file.gcount(), '\0') > 0;
  return has_zero || path.extension() == ".safetensors";
}

int replay_capsule(const fs::path& path, const ReplayOptions& options) {
  const Stopwatch watch;
  if (!options.filters.empty())
    throw InputError({"--filter"}, "this selects among a report's runs, and a capsule is one run");
  engine::catch_interrupts();
  const capsule::Capsule saved = capsule::read_capsule(path);
  capsule::Replay replay(path, saved, reveal_secrets(options.command));
  capsule::Diagnosis diagnosis;
  try {
    diagnosis = replay.run(options.timeout.value_or(kReplaySeconds));
  } catch (const engine::Interrupted&) {
    diagnosis.error = "it was interrupted";
  }

  reports::Entry entry{.seconds = watch.seconds(), .replay = "misstep replay " + path_word(path.string())};
  entry.scenario.name = path.filename().string();
  entry.result = capsule::result_of(entry.scenario, saved, diagnosis);
  if (!options.command.empty()) entry.replay += " --";
  for (const std::string& word : hide_secrets(options.command)) entry.replay += " " + shell_word(word);
  std::cout << reports::headline(entry, terminal_style()) << capsule::tell(saved, diagnosis) << std::flush;

  reports::Report report{.misstep_version = MISSTEP_VERSION,
                         .torch_version = diagnosis.torch.empty() ? saved.torch : diagnosis.torch,
                         .seconds = watch.seconds(),
                         .additions = {{"capsule", saved.json}, {"diagnosis", diagnosis.json()}}};
  report.entries.push_back(std::move(entry));
  const bool written = options.output.write(report);
  if (options.debug && diagnosis.first && diagnosis.first->op) {
    replay.debug();
  } else if (options.debug) {
    std::cerr << "--debug: there is no operation to stop at\n";
  }
  return exit_code_of(report, written);
}

struct Rerun {
  const capsule::StoredRun* stored;
  std::vector<std::string> arguments;
};

std::vector<Rerun> choose_reruns(const capsule::StoredReport& stored, const ReplayOptions& options) {
  std::vector<Rerun> reruns;
  for (const capsule::StoredRun& run : stored.runs) {
    const auto matches = [&](const std::string& glob) {
      return fnmatch(glob.c_str(), run.result.name.c_str(), 0) == 0;
    };
    if (options.filters.empty() ? run.result.status == Status::failed : std::ranges::any_of(options.filters, matches)) {
      reruns.push_back(
          {&run, capsule::replay_arguments(run.replay, {options.path + ": " + in_quotes(run.result.name)})});
    }
  }
  return reruns;
}

/// Shows what is about to run. False if the user, when asked, does not want that.
bool announce(const capsule::StoredReport& stored, const std::vector<Rerun>& reruns) {
  std::vector<std::string> commands;
  std::ranges::transform(stored.runs, std::back_inserter(commands), &capsule::StoredRun::replay);
  const bool is_own = capsule::is_own_report(commands);
  std::set<std::string> missing;
  std::cout << (is_own ? "Running:\n"
                       : "This report was not made by you in this folder. Its commands can do anything:\n");
  for (const Rerun& rerun : reruns) {
    std::cout << "  " << printable(rerun.stored->replay) << '\n';
    for (const std::string& name : missing_secrets(rerun.stored->replay)) missing.insert(name);
  }
  for (const std::string& name : missing)
    std::cout << "The report leaves out a secret. If the script needs it, set " << printable(name) << ".\n";
  std::cout << std::flush;
  if (is_own || isatty(STDIN_FILENO) == 0) return true;
  std::cerr << "Run them? [y/N] ";
  std::string answer;
  std::getline(std::cin, answer);
  return folded(answer) == "y" || folded(answer) == "yes";
}

/// Runs it in a misstep of its own, prints what that prints, and adds its results to `report`.
void run_again(const Rerun& rerun, const fs::path& scratch, const ReplayOptions& options, reports::Report& report) {
  const fs::path result = scratch / "report.json";
  const fs::path log = scratch / "output";
  fs::remove(result);
  capsule::Invocation command{.words = rerun.arguments,
                              .variables = {{kWithinReport, "1"}, {"GITHUB_ACTIONS", {}}, {"GITHUB_STEP_SUMMARY", {}}}};
  std::vector<std::string> extra{"--report", result.string(), "--verbose"};
  if (options.debug && rerun.arguments[0] == "run")
    extra.insert(extra.end(), {"--tape", "--history", scratch / "kept"});
  command.words.insert(command.words.begin() + 1, extra.begin(), extra.end());
  command.words.insert(command.words.begin(), fs::read_symlink("/proc/self/exe"));
  const capsule::Ending ending = capsule::run_quietly(command, log, {}, options.timeout);

  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const bool is_summary = fnmatch("[0-9]* passed, [0-9]* failed*", line.c_str(), 0) == 0;
    if (!is_summary) std::cout << line << '\n';
  }
  if (!fs::exists(result)) {
    const capsule::StoredRun& stored = *rerun.stored;
    const std::string why = ending.timed_out ? "its command ran out of time" : "its command " + ending.text;
    report.entries.push_back(
        {stored.scenario, checker::not_run(stored.scenario, Status::error, why), 0, stored.replay});
    std::cout << reports::headline(report.entries.back(), terminal_style())
              << reports::story(report.entries.back(), terminal_style()) << '\n';
    return;
  }
  capsule::StoredReport fresh = capsule::read_report(result);
  report.torch_version = fresh.torch_version;
  for (capsule::StoredRun& run : fresh.runs) {
    report.entries.push_back({std::move(run.scenario), std::move(run.result), run.seconds, std::move(run.replay)});
    report.entries.back().stored_policy = std::move(run.policy);
  }
}

/// Plays the tape that `run_again` has kept of the rank with the first non-finite value.
bool debug_tape(const Result& result, const fs::path& scratch) {
  if (!result.first_nonfinite) return false;
  const std::string ending = fmt::format(".rank{}.tape", result.first_nonfinite->rank);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(scratch / "kept", ignored)) {
    if (!entry.path().string().ends_with(ending)) continue;
    const capsule::Invocation gdb{capsule::under_gdb({engine::default_worker_program(), entry.path(), "--break"})};
    capsule::require_program(gdb);
    capsule::run_interactively(gdb);
    return true;
  }
  return false;
}

int replay_report(const fs::path& path, const ReplayOptions& options) {
  const Stopwatch watch;
  const capsule::StoredReport stored = capsule::read_report(path);
  if (!options.command.empty())
    throw InputError({path.string()}, "a report names its own commands, so none follows `--`");
  if (std::getenv(kWithinReport) != nullptr) throw InputError({path.string()}, "a report cannot replay a report");
  const std::vector<Rerun> reruns = choose_reruns(stored, options);
  if (reruns.empty()) {
    std::cerr << "nothing to replay: "
              << (options.filters.empty() ? "no run of this report failed; --filter selects any by name"
                                          : "--filter matches no run of this report")
              << '\n';
  }
  if (!reruns.empty() && !announce(stored, reruns)) {
    std::cerr << "nothing was run\n";
    return kInconclusive;
  }
  engine::catch_interrupts();
  reports::Report report{.misstep_version = MISSTEP_VERSION};
  bool debugged = false;
  for (const Rerun& rerun : reruns) {
    const engine::ScratchFolder scratch;
    try {
      if (engine::interrupted()) throw engine::Interrupted{};
      run_again(rerun, scratch.path(), options, report);
    } catch (const engine::Interrupted&) {
      report.unfinished.push_back(rerun.stored->result.name);
      continue;
    }
    if (options.debug && !debugged && !report.entries.empty())
      debugged = debug_tape(report.entries.back().result, scratch.path());
  }
  if (options.debug && !debugged) {
    std::cerr << "--debug: no built-in scenario here has a non-finite value to stop at. For a script, replay a capsule "
                 "from `misstep watch`.\n";
  }
  report.seconds = watch.seconds();
  std::cout << reports::summary(report, terminal_style()) << std::flush;
  return exit_code_of(report, options.output.write(report));
}

int replay(const ReplayOptions& options) {
  const fs::path path = file_to_replay(options.path);
  options.output.require_targets({path});
  return looks_like_capsule(path) ? replay_capsule(path, options) : replay_report(path, options);
}

}  // namespace

Action replay_command(Arguments& arguments) {
  const auto options = std::make_shared<ReplayOptions>();
  arguments.positional("PATH", options->path, "A capsule, a folder that holds one, or a JSON report");
  arguments.flag("--debug", options->debug, "Stop at the first bad operation, in pdb or gdb");
  arguments.repeatable("--filter", "GLOB", options->filters, "Replay a report's runs of this name, failed or not");
  arguments.number("--timeout", options->timeout, 1, 1'000'000, "The seconds that a replay may take (default: 600)");
  options->output.declare(arguments);
  arguments.optional_trailing_command(options->command);
  return [options] { return replay(*options); };
}

}  // namespace misstep::cli
