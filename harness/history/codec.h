#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/history/events.h"

namespace misstep::history {

/// A `# misstep: ignore[PROPERTY] REASON` at a line of the program.
struct Ignore {
  std::string source;
  std::string property;
  std::string reason;

  bool operator==(const Ignore&) const = default;
};

/// The first line of a history.
struct Header {
  std::string torch;                   ///< The version that ran.
  std::string scenario;                ///< As JSON.
  std::optional<bool> standard_case;   ///< It is a case of `misstep test`, of which no outcome is expected.
  std::optional<std::string> gave_up;  ///< Why the probe could not follow the run.
  std::int64_t format = kFormat;
  std::vector<Ignore> ignores;
  std::optional<std::string> framework;   ///< That steps the optimizer for the program.
  std::optional<std::string> uncompiled;  ///< How the program failed with `torch.compile`, which is therefore off.
};

/// What a further run is to a history's first.
enum class Role {
  clean,          ///< Without its faults.
  rerun,          ///< The same again. Of a program: clean, with other seeds wherever it sets none.
  quarter_scale,  ///< Clean, at a quarter of the loss scale.
  traced,         ///< Up to a NaN that arose by itself, to name its operation.
  resumed,        ///< A program's second start, after its `restart`.
  unbroken,       ///< With those of its faults that its checkpoint holds, and no restart.
  repeat,         ///< Clean, with the same seeds, to measure a program's own noise.
  spoilt,         ///< With NaN in the parameters that got no gradient, to tell whether the loss uses them.
  worsened,       ///< With a metric that gets a little worse each time, where the first run has its faults in it.
  same_ranks,     ///< Clean, with no dropout and with each sample's digest, to be compared with the next.
  other_ranks,    ///< The same on the scenario's `against_ranks`.
};

/// The line with which a further run begins.
struct RunHeader {
  Role role = Role::clean;
  std::string scenario;
};

/// Each is one line, with its newline.
std::string encode(const Header& header);
std::string encode(const RunHeader& header);
std::string encode(int rank, const Event& event);

// These throw std::runtime_error with the cause.
Header decode_header(std::string_view line);
/// Nothing if the line is of another type.
std::optional<RunHeader> decode_run_header(std::string_view line);
int decode_rank(std::string_view line);
/// Nothing for an event type that this release does not know.
std::optional<Event> decode(std::string_view line);

/// False only if the line cannot be of this type. Far cheaper than decoding it.
bool may_be(std::string_view line, std::string_view type);

}  // namespace misstep::history

template <>
inline constexpr auto misstep::kNames<misstep::history::Role> =
    misstep::name_list("clean", "rerun", "quarter-scale", "traced", "resumed", "unbroken", "repeat", "spoilt",
                       "worsened", "same-ranks", "other-ranks");
