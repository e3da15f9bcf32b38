#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "harness/history/events.h"

namespace misstep::history {

/// The first line of a history.
struct Header {
  std::string torch;     ///< The version that ran.
  std::string scenario;  ///< As JSON.
};

/// Each is one line, with its newline.
std::string encode(const Header& header);
std::string encode(int rank, const Event& event);

// These throw std::runtime_error with the cause.
Header decode_header(std::string_view line);
int decode_rank(std::string_view line);
/// Nothing for an event type that this release does not know.
std::optional<Event> decode(std::string_view line);

/// False only if the line cannot be of this type. Far cheaper than decoding it.
bool may_be(std::string_view line, std::string_view type);

}  // namespace misstep::history
