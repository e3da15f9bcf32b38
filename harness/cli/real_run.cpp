#include "harness/cli/real_run.h"

#include <unistd.h>

#include <iostream>
#include <ranges>

#include "harness/support/input_error.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

/// The folder is made only when a capsule is saved, which may be days from now. Nothing of this stops the run.
void warn_if_unwritable(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::path existing = std::filesystem::absolute(folder);
  while (!std::filesystem::exists(existing, ignored) && existing.has_relative_path()) existing = existing.parent_path();
  const bool is_folder = std::filesystem::is_directory(existing, ignored);
  if (is_folder && access(existing.c_str(), W_OK | X_OK) == 0) return;
  std::cerr << "misstep: warning: no capsule can be saved in " << printable(folder.string()) << ", since "
            << printable(existing.string()) << (is_folder ? " cannot be written" : " is not a folder") << '\n';
}

/// These options make Python ignore PYTHONPATH or `sitecustomize`, which is the way in.
void warn_if_isolated(const std::vector<std::string>& command, std::string_view done) {
  if (!std::filesystem::path(command[0]).filename().string().starts_with("python")) return;
  for (const std::string& word : command | std::views::drop(1)) {
    if (!word.starts_with('-') || word == "-c" || word == "-m") return;
    if (word == "-I" || word == "-E" || word == "-S") {
      std::cerr << "misstep: warning: a Python that is started with " << word << " cannot be " << done << '\n';
    }
  }
}

}  // namespace

std::filesystem::path prepare_real_run(const std::optional<std::string>& out, const std::vector<std::string>& command,
                                       std::string_view done) {
  std::filesystem::path folder = out.value_or("misstep-out");
  if (folder.empty()) throw InputError({"--out ''"}, "the path is empty");
  warn_if_unwritable(folder);
  warn_if_isolated(command, done);
  return folder;
}

}  // namespace misstep::cli
