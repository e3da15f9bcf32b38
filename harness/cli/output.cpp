#include "harness/cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <set>
#include <system_error>
#include <utility>

#include "harness/capsule/own_reports.h"
#include "harness/support/text.h"
#include "reports/github.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::cli {
namespace {

namespace fs = std::filesystem;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void require_safe_target(const fs::path& path, const std::string& option, const std::vector<fs::path>& taken) {
  std::error_code ignored;
  // Opening a pipe would wait for its reader, and a device may well take several reports.
  if (fs::is_other(path, ignored)) return;
  require_writable(path, option);
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path), ignored);
  for (const fs::path& other : taken) {
    if (resolved == fs::weakly_canonical(fs::absolute(other), ignored)) {
      throw InputError({option + " " + shell_word(path.string())}, "this command already reads or writes that file");
    }
  }
}

}  // namespace

void OutputOptions::declare(Arguments& arguments) {
  // Every command passes here before it prints anything.
  reports::defuse_workflow_commands();
  arguments.option("--report", "FILE", report, "Write a JSON report");
  arguments.option("--junit", "FILE", junit, "Write a JUnit report");
  arguments.option("--html", "FILE", html, "Write a page with timelines and plots, which works offline");
  arguments.flag("-v,--verbose", verbose, "Tell the story of passing scenarios too");
}

void require_writable(const fs::path& path, const std::string& option) {
  const Place place{option + " " + shell_word(path.string())};
  if (path.empty()) throw InputError(place, "the path is empty");
  try {
    // Throws for a name that is too long, which the trial below, under a name of its own, would not show.
    if (fs::exists(path) && access(path.c_str(), W_OK) != 0) throw std::system_error(errno, std::generic_category());
    const AtomicFile trial(path);
  } catch (const std::system_error& error) {
    const bool no_folder = error.code() == std::errc::no_such_file_or_directory && path.has_parent_path();
    throw InputError(place, "cannot write there: " + error.code().message(),
                     no_folder ? suggest_path(path.parent_path()) : "");
  }
}

void OutputOptions::require_targets(std::vector<fs::path> taken) const {
  for (const auto& [path, option] : {std::pair(report, "--report"), {junit, "--junit"}, {html, "--html"}}) {
    if (!path) continue;
    require_safe_target(*path, option, taken);
    taken.emplace_back(*path);
  }
}

bool OutputOptions::write(const reports::Report& whole) const {
  bool written = true;
  const auto write_to = [&](const std::optional<std::string>& path, auto writer) {
    try {
      if (path) writer(whole, *path);
    } catch (const std::system_error& error) {
      std::cerr << "error: " << printable(error.what()) << '\n';
      written = false;
    }
  };
  write_to(report, reports::write_json);
  if (report && written) {
    std::vector<std::string> commands;
    std::ranges::transform(whole.entries, std::back_inserter(commands), &reports::Entry::replay);
    capsule::remember_report(commands);
  }
  write_to(junit, reports::write_junit);
  write_to(html, reports::write_html);
  reports::tell_github(whole);
  return written;
}

std::vector<std::optional<engine::Keep>> plan_kept_files(const std::vector<SuiteEntry>& suite,
                                                         const std::optional<std::string>& folder, bool tapes) {
  std::vector<std::optional<engine::Keep>> plans(suite.size());
  if (!folder) return plans;
  std::error_code error;
  fs::create_directories(*folder, error);
  if (error) throw InputError({"--history " + shell_word(*folder)}, "cannot make this folder: " + error.message());

  std::set<std::string> taken;
  for (std::size_t i = 0; i < suite.size(); ++i) {
    std::string stem = suite[i].scenario.name.substr(0, 180);
    std::ranges::replace_if(stem, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
    std::string unique = stem;
    for (int copy = 2; !taken.insert(unique).second; ++copy) unique = fmt::format("{}-{}", stem, copy);
    plans[i] = {fs::path(*folder) / unique, tapes};
  }
  if (!plans.empty()) require_writable(plans[0]->history(), "--history");
  return plans;
}

int exit_code_of(const reports::Report& report, bool written) {
  if (report.count(Status::failed) > 0) return kFailed;
  const bool doubtful =
      report.count(Status::inconclusive) + report.count(Status::error) > 0 || !report.unfinished.empty();
  return doubtful || !written || report.count(Status::passed) == 0 ? kInconclusive : kPassed;
}

bool on_terminal() { return isatty(STDOUT_FILENO) != 0 && variable("TERM") != "dumb"; }

reports::Style terminal_style() { return {.colour = on_terminal() && variable("NO_COLOR").empty()}; }

Output::Output(const OutputOptions& options, std::vector<std::string> names, const std::vector<fs::path>& inputs)
    : options_(options),
      names_(std::move(names)),
      style_(terminal_style()),
      on_terminal_(on_terminal()),
      entries_(names_.size()) {
  options.require_targets(inputs);
  show_progress();
}

void Output::add(std::size_t index, reports::Entry entry) {
  const std::lock_guard lock(mutex_);
  entries_[index] = std::move(entry);
  ++done_;
  clear_progress();
  for (; printed_ < entries_.size() && entries_[printed_]; ++printed_) print(*entries_[printed_]);
  show_progress();
}

int Output::finish(const std::string& torch_version, double seconds) {
  clear_progress();
  reports::Report report{.misstep_version = MISSTEP_VERSION, .torch_version = torch_version, .seconds = seconds};
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (!entries_[i]) {
      report.unfinished.push_back(names_[i]);
      continue;
    }
    if (i >= printed_) print(*entries_[i]);
    report.entries.push_back(std::move(*entries_[i]));
  }
  std::cout << reports::summary(report, style_) << std::flush;
  return exit_code_of(report, options_.write(report));
}

void Output::print(const reports::Entry& entry) {
  const Status status = entry.result.status;
  // A cause that keeps every scenario from running, such as a missing trainer, is told once.
  const bool is_repeat =
      status == Status::error && std::exchange(last_error_, entry.result.problems) == entry.result.problems;
  const bool wants_story = (status != Status::passed && !is_repeat) || options_.verbose || entries_.size() == 1;
  std::cout << reports::headline(entry, style_);
  if (wants_story && status != Status::skipped) std::cout << reports::story(entry, style_) << '\n';
  std::cout.flush();
}

void Output::show_progress() const {
  if (on_terminal_ && done_ < entries_.size())
    std::cout << fmt::format("running: {} of {} done", done_, entries_.size()) << std::flush;
}

void Output::clear_progress() const {
  if (on_terminal_) std::cout << "\r\x1b[K";
}

}  // namespace misstep::cli
