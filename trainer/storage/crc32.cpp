#include "trainer/storage/crc32.h"

#include <zlib.h>

namespace misstep {

std::uint32_t crc32_of(std::string_view bytes, std::uint32_t crc) {
  // zlib takes a null pointer, which an empty tensor has, as a request to start afresh.
  if (bytes.empty()) return crc;
  return static_cast<std::uint32_t>(crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

}  // namespace misstep
