#pragma once

// A scenario once it has been read: inheritance, the matrix, overrides and the preset are all resolved.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/scenario/fault.h"
#include "harness/scenario/policy_names.h"

namespace misstep {

inline constexpr int kScenarioFormat = 1;

enum class ModelKind { mlp, snn, ctc, detector, lm };
template <>
inline constexpr auto kNames<ModelKind> = name_list("mlp", "snn", "ctc", "detector", "lm");

enum class DeviceKind { cpu, cuda };
template <>
inline constexpr auto kNames<DeviceKind> = name_list("cpu", "cuda");

enum class Outcome { completed, stopped, out_of_memory, deadlock, crashed, timeout };
template <>
inline constexpr auto kNames<Outcome> =
    name_list("completed", "stopped", "out_of_memory", "deadlock", "crashed", "timeout");

enum class DecimalMark { point, comma };
template <>
inline constexpr auto kNames<DecimalMark> = name_list("point", "comma");

/// How a table is read. What is unset is told from the file, or refused if that is ambiguous.
struct TableFormat {
  std::optional<std::string> label;    ///< Its column: a name in the header, or else a number from 1.
  std::optional<std::int64_t> header;  ///< Its line, from 1, or 0 if there is none.
  std::optional<std::int64_t> footer;  ///< How many rows at the end are no data.
  std::optional<bool> comments;        ///< Whether every row that starts with # is one.
  std::optional<DecimalMark> decimal;  ///< The other mark then separates thousands.

  auto operator<=>(const TableFormat&) const = default;
};

struct Workload {
  ModelKind model = ModelKind::mlp;
  std::int64_t samples = 96;    ///< Per epoch, over all ranks.
  std::int64_t batch_size = 4;  ///< Per rank.
  std::int64_t epochs = 1;
  std::optional<std::string> data;
  double holdout = 0;
  bool shuffle = true;
  std::int64_t width = 32;
  std::int64_t depth = 2;
  std::optional<std::int64_t> length;  ///< Time steps, frames, voxels or tokens in a sample.
  double dropout = 0;
  double input_scale = 1;
  bool batch_norm = false;
  bool guards = true;
  TableFormat table;

  [[nodiscard]] std::int64_t sample_length() const { return length.value_or(model == ModelKind::snn ? 8 : 16); }
};

struct ExpectedNonFinite {
  std::optional<int> rank;
  std::optional<std::int64_t> batch;
  std::optional<Phase> phase;
  std::optional<std::string> module;
  std::optional<bool> injected;
  std::optional<std::string> op;
};

struct Expectation {
  std::optional<Outcome> outcome;  ///< Unset: completed or stopped.
  std::vector<std::string> violated;
  std::optional<std::vector<std::string>> warned;
  std::optional<std::string> reason;
  std::optional<std::int64_t> batches_run;
  std::optional<std::vector<std::int64_t>> skipped;
  std::optional<double> final_scale;
  std::optional<ExpectedNonFinite> first_nonfinite;
  std::optional<std::int64_t> checkpoints_refused;
  std::optional<double> min_accuracy;
};

/// A user's own training program, as the subject in place of a workload.
struct Program {
  std::vector<std::string> command;
  std::string directory;                ///< Where it runs. Absolute once the scenario is loaded.
  std::vector<std::string> resume;      ///< Arguments that are added when it is started again after a `restart`.
  std::optional<std::int64_t> batches;  ///< Where its run is ended. Unset: once there is enough evidence.
  bool redirect = true;                 ///< Without a GPU, what it asks of CUDA is done on the CPU.
  bool fork = true;                     ///< Its runs are forked from a process that has done its imports.
  std::vector<std::string> needs;       ///< Python modules without which it is skipped.
  bool hides_gpu = false;               ///< The scenario asks for the CPU in so many words.
  /// The dotted paths of the keys that were written under `trainer`. The policy's other values mean nothing.
  std::vector<std::string> declared;
  /// The scenario wrote `timeout`, which then limits a whole run. Otherwise it limits the time between two events.
  bool has_timeout = false;
  std::optional<std::string> loss;  ///< The FILE:LINE at which its loss is made, where that is not found by itself.
  std::vector<std::string> local;   ///< Patterns for the names of the parameters that are a rank's own.
  bool shorten = false;             ///< Its epochs are cut short, so that their ends come soon.
  bool protect = false;             ///< It runs as under `misstep protect`.
  /// Its updates are compared with those on so many ranks, and it resumes on so many.
  std::optional<std::int64_t> against_ranks;

  explicit operator bool() const { return !command.empty(); }
  /// Whether `key` was written, or a preset that fills it.
  [[nodiscard]] bool declares(std::string_view key) const { return std::ranges::find(declared, key) != declared.end(); }
};

struct Scenario {
  int format = kScenarioFormat;
  std::string name;
  std::string about;
  std::vector<std::string> tags;
  std::uint64_t seed = 0;
  DeviceKind device = DeviceKind::cpu;
  int threads = 1;  ///< Per rank. Fixed by the scenario, because sums on the CPU depend on it.
  ByteCount bucket_bytes{25 << 20};
  double timeout = 300;
  bool rerun = true;
  Workload workload;
  Program program;
  Policy trainer;
  std::optional<std::string> defect;
  std::vector<Fault> faults;
  Expectation expect;

  /// Whether the built-in trainer evaluates as it runs.
  [[nodiscard]] bool evaluates() const {
    return trainer.early_stop || std::ranges::any_of(faults, strikes_metric, &Fault::kind);
  }
};

}  // namespace misstep
