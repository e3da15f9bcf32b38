#pragma once

// How a loop weights its batches, as far as its clean run shows.

#include <array>
#include <optional>
#include <span>

#include "harness/checker/windows/window.h"

namespace misstep::checker {

/// What the weights within a window can be in proportion to.
enum class Proportion { even, units, samples, units_within_rank };

/// One update's weights, in the terms in which a normalisation is stated.
struct WindowWeights {
  std::array<bool, 4> fits{};    ///< By Proportion.
  std::vector<double> relative;  ///< The first few, each over the total.
  double total = 0;              ///< Without its sign: a loop may maximise.
  double batches = 0;            ///< Over all ranks, as are the next two.
  double units = 0;
  double samples = 0;
  double norm = 0;  ///< Of what the update read.
  /// The loop made the gradient smaller after the last backward pass, beyond unscaling, and called no clip.
  bool shrunk = false;
  bool one_term = true;

  [[nodiscard]] bool is(Proportion proportion) const { return fits[static_cast<std::size_t>(proportion)]; }
};

/// Nothing unless the update was applied, and holds each of its window's gradients once, with a measured weight.
/// Otherwise it is for batch-used-once to judge.
std::optional<WindowWeights> weights_of(const Window& window, double tolerance);

/// What most whole windows of the clean run have in common.
struct Weighting {
  std::int64_t windows = 0;
  double tolerance = 0;
  std::array<bool, 4> fits{};
  bool periodic = false;  ///< A batch's weight follows from its place in the window.
  bool one_term = true;
  bool mixes_signs = false;  ///< Some batches of a window are pushed up and others down, as by an advantage.
  std::optional<double> total;
  std::optional<double> per_unit;      ///< Where the total varies, because a sum is divided by a constant.
  std::optional<double> clip_by_hand;  ///< The norm to which the loop itself shrinks its gradient.

  [[nodiscard]] bool is(Proportion proportion) const { return fits[static_cast<std::size_t>(proportion)]; }
  [[nodiscard]] bool has_proportion() const;
  [[nodiscard]] bool shares_proportion_with(const WindowWeights& window) const;
  [[nodiscard]] bool was_clipped_by_hand(const WindowWeights& window) const;
};

Weighting infer_weighting(std::span<const WindowWeights> windows, double tolerance);

/// How closely a program's weights can be measured, by the type of its `.grad`.
double weight_tolerance(const std::optional<history::Start>& start);

}  // namespace misstep::checker
