#include "harness/capsule/capsule.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <system_error>

#include "harness/capsule/json_input.h"
#include "harness/support/descriptor.h"
#include "harness/support/text.h"
#include "trainer/storage/crc32.h"

namespace misstep::capsule {
namespace {

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The limit of safetensors itself.

[[noreturn]] void refuse(const Place& place, const std::string& cause) {
  throw InputError(place, cause, "`misstep watch` writes a capsule whole or not at all, so try the original file");
}

std::string_view header_of(std::string_view bytes, const Place& place) {
  if (bytes.empty()) refuse(place, "the capsule is cut off: it is empty");
  if (bytes.size() <= kLengthBytes) refuse(place, "the capsule is cut off before its header");
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > kMaxHeaderBytes || bytes[kLengthBytes] != '{') {
    throw InputError(place, "this is not a capsule, or it is damaged: it does not start as a safetensors file does");
  }
  if (length > bytes.size() - kLengthBytes) {
    refuse(place, fmt::format("the capsule is cut off in its header, after {} of {} bytes", bytes.size(),
                              kLengthBytes + length));
  }
  return bytes.substr(kLengthBytes, length);
}

std::optional<std::uint64_t> bytes_of(const Json& tensor) {
  using Type = std::pair<std::string_view, std::uint64_t>;
  constexpr std::array<Type, 11> kTypes{{{"F64", 8},
                                         {"I64", 8},
                                         {"C64", 8},
                                         {"F32", 4},
                                         {"I32", 4},
                                         {"F16", 2},
                                         {"BF16", 2},
                                         {"I16", 2},
                                         {"I8", 1},
                                         {"U8", 1},
                                         {"BOOL", 1}}};
  const auto* type = std::ranges::find(kTypes, get<std::string>(tensor, "dtype").value_or(""), &Type::first);
  if (type == kTypes.end() || !member(tensor, "shape").is_array()) return std::nullopt;
  std::uint64_t bytes = type->second;
  for (const Json& length : member(tensor, "shape")) {
    if (!length.is_number_unsigned() || __builtin_mul_overflow(bytes, length.get<std::uint64_t>(), &bytes)) {
      return std::nullopt;
    }
  }
  return bytes;
}

/// Where the last tensor ends.
std::uint64_t check_tensors(const Json& header, const Place& place) {
  std::uint64_t end = 0;
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    const auto offsets = get_list<std::uint64_t>(tensor, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1] || bytes_of(tensor) != offsets[1] - offsets[0]) {
      refuse(place, "the capsule is damaged: the type, shape and size of tensor " + in_quotes(name) + " disagree");
    }
    end = std::max(end, offsets[1]);
  }
  return end;
}

void check_checksum(std::string_view bytes, std::string_view header, const Place& place) {
  constexpr std::string_view kKey = R"("crc32":")";
  constexpr std::string_view kBlank = "00000000";
  const std::size_t key = header.find(kKey);
  if (key == std::string_view::npos || header.size() - key < kKey.size() + kBlank.size()) {
    refuse(place, "the capsule is damaged: it has no checksum");
  }
  const std::size_t digits = kLengthBytes + key + kKey.size();
  const std::uint32_t crc =
      crc32_of(bytes.substr(digits + kBlank.size()), crc32_of(kBlank, crc32_of(bytes.substr(0, digits))));
  if (bytes.substr(digits, kBlank.size()) != fmt::format("{:08x}", crc)) {
    refuse(place, "the capsule is damaged: its checksum is wrong");
  }
}

Json object_in(std::string_view text, std::string_view what, const Place& place) {
  try {
    return parse_object(text);
  } catch (const std::runtime_error& error) {
    refuse(place, fmt::format("the capsule is damaged: its {} {}", what, error.what()));
  }
}

Capsule summary_of(const Json& metadata, const Place& place) {
  const auto producer = get<Producer>(metadata, "producer");
  if (!producer) throw InputError(place, "the capsule's producer is neither \"python\" nor \"libtorch\"");
  const Json summary = object_in(get<std::string>(metadata, "summary").value_or(""), "summary", place);
  return {.producer = *producer,
          .trigger = get<std::string>(summary, "trigger").value_or(""),
          .rank = get<int>(summary, "rank").value_or(0),
          .ranks = get<int>(summary, "ranks").value_or(1),
          .batch = get<std::int64_t>(summary, "batch").value_or(0),
          .window = get<std::int64_t>(summary, "window").value_or(0),
          .precision = get<Precision>(summary, "precision"),
          .device = get<std::string>(summary, "device").value_or("cpu"),
          .scale = get<double>(summary, "scale").value_or(1),
          .torch = get<std::string>(member(summary, "versions"), "torch").value_or(""),
          .losses = get_list<double>(summary, "losses"),
          .norms = get_list<double>(summary, "norms"),
          .launch = get<std::string>(summary, "launch").value_or(""),
          .script = get<std::string>(summary, "script").value_or(""),
          .json = summary.dump()};
}

}  // namespace

Capsule parse_capsule(std::string_view bytes, const Place& place) {
  const std::string_view text = header_of(bytes, place);
  const Json header = object_in(text, "header", place);
  const Json& metadata = member(header, "__metadata__");
  const auto format = get<std::string>(metadata, "misstep_capsule");
  if (!format) {
    throw InputError(place, "this safetensors file is not a capsule, or its header is damaged",
                     "`misstep watch -- COMMAND` saves a capsule at a run's first NaN");
  }
  if (*format != std::to_string(kFormat)) {
    throw InputError(place,
                     fmt::format("the capsule has format {}, and this misstep reads {}", in_quotes(*format), kFormat),
                     "replay it with the release that wrote it");
  }
  const std::uint64_t needed = check_tensors(header, place);
  const std::uint64_t held = bytes.size() - kLengthBytes - text.size();
  if (held < needed) {
    refuse(place, fmt::format("the capsule is cut off: it holds {} of its tensors' {} bytes", held, needed));
  }
  if (held > needed) refuse(place, fmt::format("the capsule is damaged: {} bytes follow its end", held - needed));
  check_checksum(bytes, text, place);
  return summary_of(metadata, place);
}

Capsule read_capsule(const std::filesystem::path& path) {
  const Place place{path.string()};
  try {
    const std::size_t size = std::filesystem::file_size(path);
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open");
    if (size == 0) return parse_capsule("", place);
    // Mapped, since it is as large as the model.
    void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
    if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category());
    const std::shared_ptr<void> mapping(start, [size](void* mapped) { munmap(mapped, size); });
    return parse_capsule({static_cast<const char*>(start), size}, place);
  } catch (const std::system_error& error) {
    throw InputError(place, "cannot be read: " + error.code().message());
  }
}

}  // namespace misstep::capsule
