#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "harness/explore/case.h"
#include "harness/scenario/suite.h"

namespace misstep::explore {

/// How far a case may go from what the scenario writes.
enum class Reach {
  same_shape,  ///< Its batches, ranks and model stay too, so that its own faults still fit.
  open_keys,   ///< Only keys that it does not write may change.
  other_runs,  ///< So may the precision, the window, the epochs and the ranks: a sound loop is sound under them all.
};

/// The scenarios that lie around one file.
class Space {
 public:
  /// `entry` was loaded with `overrides`. No case changes the keys that they or a matrix set, or the `kept` ones.
  /// Throws InputError.
  Space(const SuiteEntry& entry, const std::vector<Override>& overrides, std::vector<std::string> kept);

  /// As it was loaded, with its own faults.
  [[nodiscard]] const Scenario& scenario() const { return scenario_; }
  /// Every file that it was read from.
  [[nodiscard]] const std::vector<std::filesystem::path>& files() const { return files_; }

  [[nodiscard]] bool writes(std::string_view path) const { return document_.find(path) != nullptr; }
  /// A key under one that is written as null is not open. Nor is any key of a program, whose loop sets its own.
  [[nodiscard]] bool is_open(std::string_view path, Reach reach) const;
  /// Whether the scenario names a preset that describes someone else's trainer.
  [[nodiscard]] bool has_foreign_preset() const;

  /// It needs no other scenario file, and its paths are absolute.
  [[nodiscard]] Node document_of(const Case& point) const;
  /// Nothing if the values do not fit together.
  [[nodiscard]] std::optional<Scenario> scenario_of(const Case& point) const;
  /// Throws InputError.
  [[nodiscard]] Scenario read(const Node& document) const;

 private:
  Scenario scenario_;
  Node document_;
  std::vector<std::string> kept_;
  std::vector<std::filesystem::path> files_;
};

/// Lays a JSON value over `document`.
void set_json(Node& document, std::string_view path, std::string_view json);

}  // namespace misstep::explore
