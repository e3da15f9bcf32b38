#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "harness/cli/commands.h"
#include "harness/engine/runner.h"
#include "harness/scenario/suite.h"
#include "reports/report.h"
#include "reports/terminal.h"

namespace misstep::cli {

struct OutputOptions {
  std::optional<std::string> report;
  std::optional<std::string> junit;
  std::optional<std::string> html;
  bool verbose = false;

  void declare(Arguments& arguments);
  /// Throws InputError if a report cannot be written, or would replace another or one of the `taken` files.
  void require_targets(std::vector<std::filesystem::path> taken) const;
  /// Writes the reports that were asked for, and on GitHub Actions the annotations and the step summary. False, after a
  /// message, if a report could not be written.
  [[nodiscard]] bool write(const reports::Report& whole) const;
};

int exit_code_of(const reports::Report& report, bool written);
bool on_terminal();
reports::Style terminal_style();

/// Throws InputError unless a file can be made at `path`, which `option` named.
void require_writable(const std::filesystem::path& path, const std::string& option);

/// Makes `folder`, and a file name in it for each scenario. A name may hold anything, and must not lead out of the
/// folder.
std::vector<std::optional<engine::Keep>> plan_kept_files(const std::vector<SuiteEntry>& suite,
                                                         const std::optional<std::string>& folder, bool tapes);

/// Collects results from any thread, prints them in the suite's order, and writes the reports.
class Output {
 public:
  /// Throws InputError if a report cannot be written, or would replace one of the `inputs`.
  Output(const OutputOptions& options, std::vector<std::string> names,
         const std::vector<std::filesystem::path>& inputs);

  void add(std::size_t index, reports::Entry entry);
  /// Returns the exit code.
  int finish(const std::string& torch_version, double seconds);

 private:
  void print(const reports::Entry& entry);
  void show_progress() const;
  void clear_progress() const;

  const OutputOptions& options_;
  std::vector<std::string> names_;
  reports::Style style_;
  bool on_terminal_;
  std::mutex mutex_;
  std::vector<std::optional<reports::Entry>> entries_;
  std::vector<std::string> last_error_;
  std::size_t printed_ = 0;
  std::size_t done_ = 0;
};

}  // namespace misstep::cli
