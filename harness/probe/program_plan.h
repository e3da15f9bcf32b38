#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "harness/scenario/fault.h"

namespace misstep::probe {

/// What the engine asks of one run of a LibTorch program. harness/engine/subjects/program/plan.h explains the members.
struct ProgramPlan {
  std::vector<Fault> faults;
  double scale_factor = 1;
  bool worsens = false;
  std::vector<std::size_t> spoilt;  ///< The places of the parameters that are to be filled with NaN.
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t least_batches = 0;
  std::optional<double> work;

  /// Throws if the folder has none that can be read.
  static ProgramPlan load(const std::filesystem::path& folder);
  /// For a later run's `spoilt`.
  static void mark_starved(const std::filesystem::path& folder, const std::vector<std::size_t>& places);

  [[nodiscard]] bool is_spent(std::int64_t batches_run, std::int64_t updates_made, double work_done) const;
};

}  // namespace misstep::probe
