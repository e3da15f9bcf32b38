#pragma once

// ranks-agree has three checks, each in its file.

#include "harness/checker/property.h"

namespace misstep::checker {

/// That the shards of one model are skipped, unscaled and clipped alike.
std::unique_ptr<Check> check_shards(const Run& run, std::string_view property);
/// That another number of ranks makes the same updates, where `against_ranks` asks for that.
std::unique_ptr<Check> check_against_ranks(const Run& run, std::string_view property);

}  // namespace misstep::checker
