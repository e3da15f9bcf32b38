#include "reports/github.h"

#include <fmt/format.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <mutex>
#include <streambuf>
#include <string>
#include <string_view>

#include "harness/checker/property.h"
#include "harness/support/text.h"
#include "reports/cases.h"
#include "reports/step_summary.h"

namespace misstep::reports {
namespace {

std::string from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool on_github() { return from_environment("GITHUB_ACTIONS") == "true"; }

class Defuser : public std::streambuf {
 public:
  explicit Defuser(std::ostream& stream) : stream_(stream), target_(stream.rdbuf(this)) {}
  ~Defuser() override { stream_.rdbuf(target_); }
  Defuser(const Defuser&) = delete;
  Defuser& operator=(const Defuser&) = delete;

 protected:
  std::streamsize xsputn(const char* text, std::streamsize count) override {
    const std::lock_guard lock(mutex_);
    std::string safe;
    for (const char c : std::string_view(text, static_cast<std::size_t>(count))) {
      if ((c == ':' && opening_colon_) || (c == '[' && hashes_ >= 2)) safe += '\\';
      safe += c;
      opening_colon_ = c == ':' && blank_so_far_;
      // The runner trims Unicode's spaces too, so any character outside ASCII is taken for one.
      blank_so_far_ = c == '\n' || c == '\r' || (blank_so_far_ && (c <= ' ' || (c & 0x80) != 0));
      hashes_ = c == '#' ? std::min(hashes_ + 1, 2) : 0;
    }
    return target_->sputn(safe.data(), std::ssize(safe)) == std::ssize(safe) ? count : 0;
  }
  int_type overflow(int_type c) override {
    const char one = traits_type::to_char_type(c);
    return c == traits_type::eof() || xsputn(&one, 1) == 1 ? traits_type::not_eof(c) : traits_type::eof();
  }
  int sync() override { return target_->pubsync(); }

 private:
  std::ostream& stream_;
  std::streambuf* target_;
  std::mutex mutex_;
  bool blank_so_far_ = true;
  bool opening_colon_ = false;
  int hashes_ = 0;
};

std::string command_text(std::string_view text, bool is_property) {
  std::string escaped;
  for (const char c : printable(text, /*keep_newlines=*/!is_property)) {
    const bool reserved = c == '%' || c == '\n' || (is_property && (c == ':' || c == ','));
    escaped += reserved ? fmt::format("%{:02X}", static_cast<int>(c)) : std::string(1, c);
  }
  return escaped;
}

/// The properties that place an annotation: at the script's line if the finding has one, or else in the scenario's
/// file.
std::string place_of(const Entry& entry, std::string_view source) {
  namespace fs = std::filesystem;
  fs::path file = entry.file;
  int line = 0;
  if (const std::size_t colon = source.rfind(':'); colon != std::string_view::npos) {
    std::from_chars(source.data() + colon + 1, source.data() + source.size(), line);
    if (line > 0) file = fs::path(entry.scenario.program.directory) / source.substr(0, colon);
  }
  for (const std::string& word : entry.scenario.program.command) {
    if (file.empty() && word.ends_with(".py")) file = fs::path(entry.scenario.program.directory) / word;
  }
  if (file.empty()) return "";
  // GitHub wants the path from the repository's root, wherever the step runs.
  std::error_code ignored;
  const std::string workspace = from_environment("GITHUB_WORKSPACE");
  const fs::path inside = fs::relative(fs::absolute(file, ignored), workspace.empty() ? "." : workspace, ignored);
  if (!inside.empty() && *inside.begin() != "..") file = inside;
  return fmt::format("file={},line={},", command_text(file.string(), true), std::max(line, 1));
}

class Annotations {
 public:
  void add(const Case& test) {
    if (test.status == Status::skipped) return;
    const Entry* entry = test.entry;
    bool explained = false;
    if (entry != nullptr) {
      for (const Finding& finding : entry->result.findings) explained = add(test, finding) || explained;
    }
    if (test.status == Status::passed || explained || repeats_.has(test)) return;
    const std::string replay = entry != nullptr && !entry->replay.empty() ? "\nreplay: " + entry->replay : "";
    errors_ += line("error", entry != nullptr ? place_of(*entry, "") : "",
                    fmt::format("{} ({})", test.name, name_of(test.status)), test.message + replay);
  }

  /// GitHub shows only the first ten of each level, but the log keeps all.
  [[nodiscard]] std::string text() const { return errors_ + warnings_; }

 private:
  /// Returns whether the finding is a reason for the scenario's failure.
  bool add(const Case& test, const Finding& finding) {
    const Entry& entry = *test.entry;
    const bool is_error = finding.severity == Severity::error;
    if (finding.known) return false;
    if (is_error &&
        (test.status != Status::failed || std::ranges::count(entry.scenario.expect.violated, finding.property) > 0))
      return false;
    if (repeats_.has(entry, finding)) return is_error;
    std::string message = finding.message;
    if (const std::string where = checker::describe(finding.where); !where.empty()) message += " (" + where + ")";
    if (const std::string_view fix = fix_for(finding); !fix.empty()) message += fmt::format("\nfix: {}", fix);
    if (!finding.fix_code.empty()) message += "\n" + finding.fix_code;
    if (finding.protect) message += fmt::format("\nprotect: {}", describe_protection(*finding.protect));
    if (!entry.replay.empty()) message += "\nreplay: " + entry.replay;
    (is_error ? errors_ : warnings_) += line(name_of(finding.severity), place_of(entry, finding.source),
                                             fmt::format("{} ({})", test.name, finding.property), message);
    return is_error;
  }

  static std::string line(std::string_view level, const std::string& place, const std::string& title,
                          const std::string& message) {
    return fmt::format("::{} {}title={}::{}\n", level, place, command_text(title, true), command_text(message, false));
  }

  std::string errors_;
  std::string warnings_;
  Repeats repeats_;
};

void add_to_step_summary(const Report& report, const std::string& path) {
  // GitHub drops a step's whole summary past 1 MiB, and several commands may share the step.
  constexpr std::uintmax_t kLimit = (1 << 20) - 4096;
  std::error_code missing;
  const std::uintmax_t used = std::filesystem::file_size(path, missing);
  const std::uintmax_t room = kLimit - (missing ? 0 : std::min(used, kLimit));
  std::ofstream file(path, std::ios::app | std::ios::binary);
  file << '\n' + step_summary(report, room / 2) << std::flush;
  if (!file) std::cerr << "warning: cannot add to the step summary " << in_quotes(path) << '\n';
}

}  // namespace

void defuse_workflow_commands() {
  if (!on_github()) return;
  static Defuser out(std::cout);
  static Defuser err(std::cerr);
}

void tell_github(const Report& report) {
  if (!on_github()) return;
  Annotations annotations;
  for (const Case& test : cases_of(report)) annotations.add(test);
  // Past std::cout, which would defuse them.
  std::cout.flush();
  std::fputs(annotations.text().c_str(), stdout);
  std::fflush(stdout);
  if (const std::string path = from_environment("GITHUB_STEP_SUMMARY"); !path.empty())
    add_to_step_summary(report, path);
}

}  // namespace misstep::reports
