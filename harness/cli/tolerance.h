#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/cli/arguments.h"
#include "harness/scenario/document.h"
#include "reports/report.h"

namespace misstep::cli {

/// --strict and --baseline, which say what fails a command.
class Tolerance {
 public:
  void declare(Arguments& arguments);
  /// Throws InputError.
  void load_baseline();
  /// Marks the findings that the baseline has, and sets the status anew. With `by_kind`, a case is compared with the
  /// baseline's cases of the same kinds of fault, since a standard case's name holds a batch number that may move.
  void apply(Result& result, bool by_kind) const;

  /// Those options as they were typed, each after a space.
  [[nodiscard]] std::string as_typed() const;

 private:
  [[nodiscard]] std::vector<const Node*> entries_like(const Result& result, bool by_kind) const;

  bool strict_ = false;
  std::optional<std::string> baseline_path_;
  Node baseline_;
};

}  // namespace misstep::cli
