#pragma once

// Each command takes its parsed options and returns an exit code. Only main.cpp sees the argument parser.

#include <optional>
#include <string>
#include <vector>

namespace misstep::cli {

enum ExitCode : int { kPassed = 0, kFailed = 1, kBadInput = 2, kInconclusive = 3 };

struct OutputOptions {
  std::optional<std::string> report;
  std::optional<std::string> junit;
  bool verbose = false;
};

struct SuiteOptions {
  std::vector<std::string> paths;
  std::vector<std::string> filters;
  std::vector<std::string> tags;
  std::vector<std::string> sets;
  std::optional<std::string> shard;
  std::optional<std::string> seed;
  std::optional<std::string> device;
  std::optional<std::string> timeout;
};

struct RunOptions {
  SuiteOptions suite;
  OutputOptions output;
  std::optional<int> jobs;
  std::optional<std::string> history;
  bool tape = false;
};

struct CheckOptions {
  std::string history;
  std::optional<std::string> rerun;
  OutputOptions output;
};

int run(const RunOptions& options);
int check(const CheckOptions& options);
/// The first of `options.paths` may be the kind of thing to list.
int list(SuiteOptions options);
int explain(const std::string& name);

}  // namespace misstep::cli
