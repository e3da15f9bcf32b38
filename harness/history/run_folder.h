#pragma once

#include <filesystem>
#include <string>

namespace misstep::history {

/// The files through which the engine and one run's ranks meet.
struct RunFolder {
  std::filesystem::path path;

  [[nodiscard]] std::filesystem::path scenario() const { return path / "scenario.json"; }
  /// Where the engine listens for a rank's events.
  [[nodiscard]] std::filesystem::path socket(int rank) const { return of_rank(rank, ".socket"); }
  [[nodiscard]] std::filesystem::path events(int rank) const { return of_rank(rank, ".events"); }
  [[nodiscard]] std::filesystem::path output(int rank) const { return of_rank(rank, ".log"); }
  [[nodiscard]] std::filesystem::path tape(int rank) const { return of_rank(rank, ".tape"); }
  [[nodiscard]] std::filesystem::path board() const { return path / "collectives"; }
  [[nodiscard]] std::filesystem::path store() const { return path / "store"; }
  /// Lists the places in the plan of the `restart` faults that are not to fire, or not again.
  [[nodiscard]] std::filesystem::path spent_faults() const { return path / "spent"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return path / "checkpoints"; }
  [[nodiscard]] std::filesystem::path history() const { return path / "history.jsonl"; }

 private:
  [[nodiscard]] std::filesystem::path of_rank(int rank, const char* extension) const {
    return path / ("rank" + std::to_string(rank) + extension);
  }
};

}  // namespace misstep::history
