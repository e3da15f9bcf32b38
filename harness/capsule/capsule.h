#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/scenario/scenario.h"
#include "harness/support/input_error.h"

namespace misstep::capsule {

inline constexpr int kFormat = 1;

enum class Producer { python, libtorch };

/// What a capsule says of itself. The rest of it is for its producer to read.
struct Capsule {
  Producer producer = Producer::python;
  std::string trigger;
  int rank = 0;
  int ranks = 1;
  std::int64_t batch = 0;
  std::int64_t window = 0;
  std::optional<Precision> precision;
  std::string device;
  double scale = 1;
  std::string torch;
  std::vector<double> losses;
  std::vector<double> norms;
  /// The name of the user's own record of how the script was started, and the script as it was named there.
  std::string launch;
  std::string script;
  /// The whole summary, as JSON.
  std::string json;
};

/// Checks every byte. Throws InputError at `place`, with the cause, unless this is a whole capsule.
Capsule parse_capsule(std::string_view bytes, const Place& place);

Capsule read_capsule(const std::filesystem::path& path);

}  // namespace misstep::capsule

template <>
inline constexpr auto misstep::kNames<misstep::capsule::Producer> = misstep::name_list("python", "libtorch");
