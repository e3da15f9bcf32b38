#include "harness/engine/subjects/program/execution.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <deque>
#include <fstream>
#include <sstream>

#include "harness/engine/subjects/program/processes.h"
#include "harness/history/codec.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/installation.h"
#include "harness/support/json_writer.h"
#include "harness/support/text.h"

namespace misstep::engine::program {
namespace {

/// Enough for a traceback, and little enough for a screen.
constexpr std::size_t kOutputLines = 30;
constexpr std::size_t kOutputLineBytes = 500;
/// Only the end of a log is read, however long it has grown.
constexpr std::streamoff kOutputBytes = 1 << 16;

void write_plan(const std::filesystem::path& path, const Scenario& scenario, const Plan& plan) {
  JsonWriter json;
  json.object([&] {
    json.key("scenario").raw(to_json(scenario));
    json.field("pretend", plan.pretend);
    json.field("learned", plan.learned);
    json.field("scale_factor", plan.scale_factor);
    json.field("trace_batch", plan.trace_batch);
    json.field("batches", plan.budget.batches);
    json.field("updates", plan.budget.updates);
    json.field("least_batches", plan.budget.least_batches);
    json.field("work", plan.budget.work);
  });
  if (!(std::ofstream(path) << json.take() << std::flush))
    throw std::system_error(errno, std::generic_category(), path.string());
}

void write_history(const std::filesystem::path& path, const Scenario& scenario, Supervisor& supervisor) {
  std::ofstream file(path, std::ios::binary);
  file << history::encode(history::Header{supervisor.torch_version(), to_json(scenario)});
  supervisor.write_events(file);
  if (!file.flush()) throw std::system_error(errno, std::generic_category(), path.string());
}

}  // namespace

Execution::Execution(Launcher& launcher, Scenario scenario, const Plan& plan) {
  write_plan(folder() / "plan.json", scenario, plan);
  std::vector<RankSocket> sockets;
  sockets.push_back({listen_at(folder() / "events.socket")});
  Processes processes(launcher.start({.folder = folder(),
                                      .shadow = plan.resumes.value_or(folder()) / "shadow",
                                      .journal = plan.learned ? *plan.learned + "/imports" : "",
                                      .arguments = plan.resumes ? scenario.program.resume : std::vector<std::string>{},
                                      .seed = plan.seed,
                                      .fork = plan.fork}));
  Supervisor supervisor(processes, std::move(sockets), {folder()},
                        {.ranks = processes.size(),
                         .timeout_seconds = scenario.timeout,
                         .events_renew_timeout = !scenario.program.has_timeout});
  supervisor.run();
  // Only an exit that was waited for counts: whether another has arrived by now is a matter of timing.
  if (!plan.learned && supervisor.all_completed()) {
    supervisor.await_exits();
    for (int rank = 0; rank < processes.size() && !bad_exit; ++rank) {
      if (processes.wait_status(rank).value_or(0) != 0) bad_exit = processes.wait_status(rank), rank_to_quote_ = rank;
    }
  }
  processes.hang_up();

  torch_version = supervisor.torch_version();
  scenario.trainer.ranks = supervisor.ranks();
  scenario.program.declared.emplace_back("ranks");
  const std::filesystem::path path = history_folder_->path() / "history.jsonl";
  write_history(path, scenario, supervisor);
  history_ = history::History::from_file(path);
  end = checker::find_run_end(*history_, supervisor.ranks());
  survey = checker::survey_run(*history_, end, scenario.faults, nullptr);
  for (int rank = supervisor.ranks(); rank-- > 0;) {
    using enum history::Ending;
    const history::Ending ending = survey.ranks[rank].end.ending;
    if (ending != completed && ending != blocked && rank < processes.size()) rank_to_quote_ = rank;
    if (ending == stopped || ending == crashed || ending == out_of_memory) failed_rank_ = rank;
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
    const std::string shown = line.substr(line.substr(0, line.size() - 1).rfind('\r') + 1, kOutputLineBytes);
    if (!in_our_frame && !trim(shown).empty()) lines.push_back(shown);
    if (lines.size() > kOutputLines) lines.pop_front();
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace misstep::engine::program
