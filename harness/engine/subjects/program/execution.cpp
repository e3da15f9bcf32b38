#include "harness/engine/subjects/program/execution.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <functional>
#include <sstream>

#include "harness/engine/memory.h"
#include "harness/engine/subjects/program/environment.h"
#include "harness/engine/subjects/program/processes.h"
#include "harness/history/assembly.h"
#include "harness/history/codec.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/installation.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep::engine::program {
namespace {

/// Enough for a traceback, and little enough for a screen.
constexpr std::size_t kOutputLines = 30;
constexpr std::size_t kOutputLineBytes = 500;
/// Only the end of a log is read, however long it has grown.
constexpr std::streamoff kOutputBytes = 1 << 16;

history::History write_history(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write) {
  std::ofstream file(path, std::ios::binary);
  write(file);
  if (!file.flush()) throw std::system_error(errno, std::generic_category(), path.string());
  return history::History::from_file(path);
}

}  // namespace

Execution::Execution(Launcher& launcher, Scenario scenario, const Plan& plan) {
  const Stopwatch watch;
  const std::int64_t earlier_kills = kills_for_memory();
  write_plan(folder(), scenario, plan);
  std::vector<RankSocket> sockets;
  sockets.push_back({listen_at(folder() / "events.socket")});
  Processes processes(launcher.start(folder(), plan));
  Supervisor supervisor(processes, std::move(sockets), {folder()},
                        {.ranks = processes.size(),
                         .timeout_seconds = scenario.timeout,
                         .events_renew_timeout = !scenario.program.has_timeout,
                         .require_room = require_room});
  supervisor.run();
  // Only an exit that was waited for counts: whether another has arrived by now is a matter of timing.
  if (!plan.learned && supervisor.all_completed()) {
    supervisor.await_exits();
    for (int rank = 0; rank < processes.size() && !bad_exit; ++rank) {
      if (processes.wait_status(rank).value_or(0) != 0) bad_exit = processes.wait_status(rank), rank_to_quote_ = rank;
    }
  }
  processes.hang_up();
  require_scratch_room(/*now=*/true);
  seconds = watch.seconds();

  torch_version = supervisor.torch_version();
  scenario.trainer.ranks = supervisor.ranks();
  scenario.program.declared.emplace_back("ranks");
  const std::filesystem::path path = history_folder_->path() / "history.jsonl";
  const bool has_parts = mark("parts").has_value();
  history_ = write_history(has_parts ? folder() / "parts.jsonl" : path, [&](std::ostream& file) {
    file << history::encode(history::Header{supervisor.torch_version(), to_json(scenario)});
    supervisor.write_events(file);
  });
  if (has_parts) history_ = write_history(path, [&](std::ostream& file) { history::assemble(*history_, file); });
  end = checker::find_run_end(*history_, supervisor.ranks());
  survey = checker::survey_run(*history_, end, scenario.faults, nullptr);
  for (int rank = supervisor.ranks(); rank-- > 0;) {
    using enum history::Ending;
    const history::Ending ending = survey.ranks[rank].end.ending;
    if (ending != completed && ending != blocked && rank < processes.size()) rank_to_quote_ = rank;
    if (ending == stopped || ending == crashed || ending == out_of_memory) failed_rank_ = rank;
  }
  if (failed_rank_) require_own_end(earlier_kills);
}

void Execution::require_own_end(std::int64_t earlier_kills) const {
  const history::End& last = survey.ranks[*failed_rank_].end;
  const bool was_killed = last.reason.ends_with(" died") || last.reason.ends_with(describe_exit(SIGKILL));
  const bool by_fault = survey.relaunched_at || survey.fired.contains(FaultKind::rank_kill);
  if (was_killed && !by_fault && kills_for_memory() > earlier_kills)
    throw std::runtime_error(
        "the machine ran out of memory, and killed the run. Use fewer --jobs, or a smaller model or batch");
  // A library may have removed the file that filled the disk.
  const std::string said = last.reason + output();
  for (const int error : {ENOSPC, EDQUOT}) {
    const std::string words = std::generic_category().message(error);
    if (said.find(words) == std::string::npos) continue;
    throw std::runtime_error(fmt::format("the run could not write ({}). Set TMPDIR to a folder with more room", words));
  }
}

std::optional<std::string> Execution::mark(const std::string& name) const {
  std::ifstream file(folder() / name);
  return file ? std::optional((std::ostringstream() << file.rdbuf()).str()) : std::nullopt;
}

std::string Execution::output() const {
  std::ifstream file(Launcher::output_of(folder(), rank_to_quote_), std::ios::ate);
  file.seekg(std::max<std::streamoff>(file.tellg() - kOutputBytes, 0));
  const std::string our_frame = "  File \"" + python_folder().string();
  std::deque<std::string> lines;
  bool in_our_frame = false;
  for (std::string line; std::getline(file, line);) {
    in_our_frame = line.starts_with(our_frame) || (in_our_frame && line.starts_with("    "));
    // A progress bar redraws its line.
    const std::string shown =
        hide_secrets(line.substr(line.substr(0, line.size() - 1).rfind('\r') + 1)).substr(0, kOutputLineBytes);
    if (!in_our_frame && !trim(shown).empty()) lines.push_back(shown);
    if (lines.size() > kOutputLines) lines.pop_front();
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace misstep::engine::program
