#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "harness/engine/explore/case.h"
#include "harness/scenario/suite.h"

namespace misstep::explore {

/// The scenarios that one file allows: what it writes is kept, and what it leaves open may take any value.
class Space {
 public:
  /// `entry` was loaded with `overrides`. The `released` keys count as open though they are written.
  /// Throws InputError.
  Space(const SuiteEntry& entry, const std::vector<Override>& overrides, const std::vector<std::string>& released);

  /// As it was loaded, with its own faults.
  [[nodiscard]] const Scenario& scenario() const { return scenario_; }
  /// Every file that it was read from.
  [[nodiscard]] const std::vector<std::filesystem::path>& files() const { return files_; }

  [[nodiscard]] bool writes(std::string_view path) const { return document_.find(path) != nullptr; }
  /// A key under one that is written as null is not open. Nor is any key of a program, whose loop sets its own.
  [[nodiscard]] bool is_open(std::string_view path) const;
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
  std::vector<std::string> released_;
  std::vector<std::filesystem::path> files_;
};

/// Lays a JSON value over `document`.
void set_json(Node& document, std::string_view path, std::string_view json);

}  // namespace misstep::explore
