#pragma once

// accumulation-exact has four checks, each in its file.

#include "harness/checker/property.h"

namespace misstep::checker {

inline constexpr Cause kWeightNotAsDeclared{
    .name = "not-as-declared", .fix = "change the loop, or what `trainer` declares", .name_in_trainer = "weight"};

/// Against `normalise`, `clip_norm` and `optimizer`, where those are declared.
std::unique_ptr<Check> check_declared_update(const Run& run, std::string_view property);
/// Against the weighting that the clean run showed, where `normalise` is not.
std::unique_ptr<Check> check_inferred_weights(const Run& run, std::string_view property);
/// That an update does not depend on the loss scale.
std::unique_ptr<Check> check_unscaling(const Run& run, std::string_view property);
/// Against `accumulation` and `tail`.
std::unique_ptr<Check> check_window_sizes(const Run& run, std::string_view property);

/// Whether the clean run's weights depend on the loss scale. Whatever else is odd about them is an echo of that.
bool weights_follow_the_scale(const Run& run);

}  // namespace misstep::checker
