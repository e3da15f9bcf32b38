#pragma once

// JSON as people type it.

#include <string>
#include <string_view>

namespace misstep {

/// Strict JSON of the same length, so that every position still holds. Comments, trailing commas, code fences and
/// no-break spaces become spaces, and True, FALSE or None become JSON's own words. Mistakes are left to the parser.
std::string strict_json(std::string_view text);

/// What to do about the token that starts `rest`, at which the parser gave up with `complaint`. It may be empty.
std::string hint_for_json(std::string_view rest, std::string_view complaint);

}  // namespace misstep
