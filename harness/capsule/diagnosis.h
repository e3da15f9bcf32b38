#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/capsule/capsule.h"
#include "harness/capsule/divergence.h"
#include "harness/checker/result.h"

namespace misstep::capsule {

/// A tensor's finite values, and a count of its others. A plain number has no type.
struct Range {
  std::string type;
  std::vector<std::int64_t> shape;
  std::optional<double> min;
  std::optional<double> max;
  std::int64_t nan = 0;
  std::int64_t inf = 0;
};

/// A finite gradient that was again too large.
struct Spike {
  int rank = 0;
  std::int64_t batch = 0;
  double norm = 0;
};

/// What a replayed program answers. docs/formats.md has the keys.
struct Diagnosis {
  std::optional<std::string> error;     ///< Why it could not be replayed.
  std::string program_output;           ///< Its last lines, if it gave no answer.
  std::optional<FirstNonFinite> first;  ///< Set if the value came back.
  std::optional<std::string> code;
  bool inherited = false;
  std::optional<std::string> fed_by;
  std::vector<std::int64_t> ranks_missing;
  std::optional<std::string> spoiled_weight;
  std::vector<Range> inputs;
  std::optional<Range> output;
  std::optional<std::vector<std::int64_t>> samples;
  std::optional<bool> samples_confirmed;
  std::int64_t batch_size = 0;
  std::optional<bool> fp32_survives;
  std::optional<bool> bf16_survives;
  std::optional<double> loss;
  bool script_changed = false;
  std::string torch;
  std::string device;
  std::optional<std::string> library_code;
  std::vector<std::int64_t> data_indices;  ///< Of the samples, in the data set.
  std::optional<Divergence> divergence;
  std::optional<Spike> spike;

  [[nodiscard]] std::string json() const;
};

Diagnosis parse_diagnosis(std::string_view text, const Capsule& capsule);

/// The result that every report is a view of.
Result result_of(const Scenario& scenario, const Capsule& capsule, const Diagnosis& diagnosis);

/// For the terminal, under the headline.
std::string tell(const Capsule& capsule, const Diagnosis& diagnosis);

std::string describe_divergence(const Divergence& divergence);
std::string describe_spike(const Spike& spike);

/// One sentence: what made the value, and where.
std::string describe_origin(const Diagnosis& diagnosis);

}  // namespace misstep::capsule
