#pragma once

#include <cstdint>
#include <string_view>

namespace misstep {

/// The CRC-32 of zlib, which is the one fast checksum that Python has too. Pass a result as `crc` to go on from it.
std::uint32_t crc32_of(std::string_view bytes, std::uint32_t crc = 0);

}  // namespace misstep
