#pragma once

#include <array>
#include <string_view>

#include "harness/support/names.h"
#include "trainer/policy.h"

namespace misstep {

template <typename... Names>
constexpr auto name_list(Names... names) {
  return std::array{std::string_view(names)...};
}

template <>
inline constexpr auto kNames<Precision> = name_list("fp32", "bf16", "fp16");
template <>
inline constexpr auto kNames<Normalise> = name_list("units", "batches", "fixed");
template <>
inline constexpr auto kNames<Tail> = name_list("step", "drop", "leak", "span");
template <>
inline constexpr auto kNames<BadLoss> = name_list("backward", "drop_batch", "drop_window");
template <>
inline constexpr auto kNames<BadGrads> = name_list("skip", "apply", "stop", "zero");
template <>
inline constexpr auto kNames<Agreement> = name_list("vote", "implicit");
template <>
inline constexpr auto kNames<Oom> = name_list("stop", "drop_window", "split");
template <>
inline constexpr auto kNames<OptimizerPolicy::Name> = name_list("adamw", "sgd");
template <>
inline constexpr auto kNames<SchedulePolicy::Name> = name_list("constant", "warmup", "cosine", "one_cycle");
template <>
inline constexpr auto kNames<SchedulePolicy::Every> = name_list("update", "epoch");
template <>
inline constexpr auto kNames<PatiencePolicy::Counts> = name_list("loss", "window");
template <>
inline constexpr auto kNames<PatiencePolicy::Reset> = name_list("clean", "epoch", "never");
template <>
inline constexpr auto kNames<ScalerPolicy::AtMin> = name_list("clamp", "stop");
template <>
inline constexpr auto kNames<OnSkipPolicy::Schedule> = name_list("hold", "advance");
template <>
inline constexpr auto kNames<OnSkipPolicy::Buffers> = name_list("restore", "keep");

}  // namespace misstep
