#pragma once

// What a script's operations gave in one window, added up over its batches and ranks. If it had a backward pass, the
// probe has left out those that lead to no gradient.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/history/events.h"

namespace misstep::compare {

/// In the order in which a window goes through them. The last three are measured once for each parameter.
enum class Stage { forward, backward, gradient, clipped, step };

/// All that the calls of an operation gave. Infinities, NaNs and a mask's large negative values count as zeros.
struct Values {
  double calls = 0;
  double elements = 0;
  double sum = 0;
  double magnitudes = 0;
  double squares = 0;
  double nonfinite = 0;  ///< Not those of a mask.
  history::Sketch sketch{};
  bool varies = false;       ///< From one call to another.
  bool is_partial = false;   ///< Each rank has a term of a sum.
  bool is_exact = false;     ///< Integers or booleans.
  bool is_gradient = false;  ///< It is in proportion to the loss's gradient, as not all of a backward pass is.

  [[nodiscard]] double size() const { return elements / calls; }
  [[nodiscard]] double root_mean_square() const;
};

struct Operation {
  Stage stage = Stage::forward;
  std::string name;  ///< Such as "aten::addmm". "parameter" and "input" stand for what no traced operation made.
  std::optional<std::string> module;
  std::optional<std::string> source;
  Values values;
  std::set<std::size_t> inputs;  ///< The operations that made them.
};

struct Operations {
  std::vector<Operation> all;     ///< By stage, and then in the order in which they first ran.
  std::vector<std::string> data;  ///< The batches' digests, by rank.
  bool was_compiled = false;      ///< The script asks for `torch.compile`, which stands aside under a trace.
};

/// From each rank's log, as the probe wrote it. Nothing if one is missing or damaged.
std::optional<Operations> merge_operations(const std::vector<std::string>& logs);

}  // namespace misstep::compare

template <>
inline constexpr auto misstep::kNames<misstep::compare::Stage> =
    misstep::name_list("forward", "backward", "gradient", "clipped", "step");
