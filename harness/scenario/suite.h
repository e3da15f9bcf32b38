#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/scenario/document.h"
#include "harness/scenario/scenario.h"

namespace misstep {

/// A value from the command line, laid over every scenario.
struct Override {
  std::string path;
  Node value;
  bool only_if_unset = false;
};

/// From "trainer.precision=fp16". The value is JSON or else a plain string. `option` names it in errors.
Override parse_override(const std::string& assignment, const std::string& option);

struct SuiteEntry {
  Scenario scenario;
  std::filesystem::path file;
  /// The name that picks this scenario when its file is run alone. Empty if the file holds no other.
  std::string name_in_file;
};

/// Reads and checks every scenario in the files and folders, in a fixed order. Throws InputError.
/// In a folder, names that start with `_` or `.` are passed over, which leaves room for files that are only extended.
std::vector<SuiteEntry> load_suite(const std::vector<std::filesystem::path>& paths,
                                   const std::vector<Override>& overrides, const std::vector<std::string>& properties);

struct Selector {
  std::vector<std::string> filters;  ///< Globs or exact names. One must match, if there are any.
  std::vector<std::string> tags;     ///< One must be present, if there are any.
  int shard = 1;                     ///< From 1.
  int shards = 1;
};

std::vector<SuiteEntry> select(std::vector<SuiteEntry> suite, const Selector& selector);

}  // namespace misstep
