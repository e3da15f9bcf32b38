#include "trainer/storage/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "trainer/random.h"
#include "trainer/storage/atomic_file.h"

namespace misstep {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// A file starts with its header's length.
constexpr std::uint64_t kLengthBytes = sizeof(std::uint64_t);
/// The header is padded, so that a reader which maps the file finds the tensors aligned.
constexpr std::size_t kHeaderAlignmentBytes = 8;
constexpr const char* kChecksumKey = "misstep_checksum";

using TypeName = std::pair<at::ScalarType, std::string_view>;
constexpr std::array<TypeName, 10> kTypes{{{at::kFloat, "F32"},
                                           {at::kDouble, "F64"},
                                           {at::kHalf, "F16"},
                                           {at::kBFloat16, "BF16"},
                                           {at::kLong, "I64"},
                                           {at::kInt, "I32"},
                                           {at::kShort, "I16"},
                                           {at::kChar, "I8"},
                                           {at::kByte, "U8"},
                                           {at::kBool, "BOOL"}}};

std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

std::string checksum(const TensorFile& file) {
  std::uint64_t sum = 0;
  for (const auto& [key, value] : file.metadata) {
    // A capsule's CRC is taken over the whole file, this sum included.
    if (key != "crc32") sum = hash_bytes(value, hash_bytes(key, sum));
  }
  for (const auto& [name, tensor] : file.tensors) sum = hash_bytes(bytes_of(tensor), hash_bytes(name, sum));
  return std::to_string(sum);
}

at::Tensor read_tensor(std::istream& stream, const nlohmann::json& entry, std::uint64_t data_start,
                       std::uint64_t data_bytes) {
  const auto* type = std::ranges::find(kTypes, entry.at("dtype").get<std::string>(), &TypeName::second);
  if (type == kTypes.end()) throw std::runtime_error("it has the unknown type " + entry.at("dtype").dump());
  const auto shape = entry.at("shape").get<std::vector<std::int64_t>>();
  const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
  if (begin > end || end > data_bytes) throw std::runtime_error("it is cut off");
  std::uint64_t bytes = c10::elementSize(type->first);
  for (const std::int64_t length : shape) {
    if (length < 0 || c10::mul_overflows(bytes, static_cast<std::uint64_t>(length), &bytes)) bytes = ~std::uint64_t{0};
  }
  if (bytes != end - begin) throw std::runtime_error("a tensor's shape does not match its size");
  at::Tensor tensor = at::empty(shape, type->first);
  stream.seekg(static_cast<std::streamoff>(data_start + begin));
  if (!stream.read(static_cast<char*>(tensor.data_ptr()), static_cast<std::streamsize>(bytes))) {
    throw std::runtime_error("it is cut off");
  }
  return tensor;
}

TensorFile read(const std::filesystem::path& path) {
  const std::uint64_t size = std::filesystem::file_size(path);
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw std::runtime_error("it cannot be opened");
  std::uint64_t header_bytes = 0;
  if (!stream.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes) || header_bytes > size - kLengthBytes) {
    throw std::runtime_error("it is cut off, or not a safetensors file");
  }
  std::string text(header_bytes, '\0');
  stream.read(text.data(), static_cast<std::streamsize>(header_bytes));
  const auto header = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) throw std::runtime_error("its header is damaged");

  TensorFile file;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") {
      entry.get_to(file.metadata);
    } else {
      file.tensors[name] = read_tensor(stream, entry, kLengthBytes + header_bytes, size - kLengthBytes - header_bytes);
    }
  }
  const auto stored = file.metadata.extract(kChecksumKey);
  if (stored && stored.mapped() != checksum(file)) throw std::runtime_error("it is damaged: its checksum is wrong");
  return file;
}

}  // namespace

std::optional<std::string> find_misfit(const NamedTensors& stored, const NamedTensors& live) {
  for (const auto& [name, tensor] : stored) {
    if (!live.contains(name)) return "this run has no \"" + name + "\"";
  }
  for (const auto& [name, tensor] : live) {
    const auto found = stored.find(name);
    if (found == stored.end()) return "it has no \"" + name + "\"";
    if (found->second.sizes() != tensor.sizes()) return "\"" + name + "\" has another shape";
    if (found->second.is_floating_point() != tensor.is_floating_point()) return "\"" + name + "\" has another type";
  }
  return std::nullopt;
}

void encode_safetensors(const TensorFile& file, const std::function<void(std::string_view)>& write,
                        const WriteProgress& progress) {
  TensorFile host = file;
  nlohmann::json header;
  std::size_t offset = 0;
  for (auto& [name, tensor] : host.tensors) {
    tensor = tensor.cpu().contiguous();
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &TypeName::first);
    if (type == kTypes.end()) throw std::invalid_argument("\"" + name + "\" has a type that cannot be saved");
    header[name] = {
        {"dtype", type->second}, {"shape", tensor.sizes().vec()}, {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  header["__metadata__"] = host.metadata;
  header["__metadata__"][kChecksumKey] = checksum(host);
  std::string text = header.dump();
  text.resize((text.size() + kHeaderAlignmentBytes - 1) / kHeaderAlignmentBytes * kHeaderAlignmentBytes, ' ');
  const std::uint64_t header_bytes = text.size();

  std::size_t written = 0;
  const auto emit = [&](std::string_view bytes) {
    write(bytes);
    if (progress) progress(written += bytes.size(), sizeof header_bytes + text.size() + offset);
  };
  emit({reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes});
  emit(text);
  for (const auto& [name, tensor] : host.tensors) emit(bytes_of(tensor));
}

void write_safetensors(const std::filesystem::path& path, const TensorFile& file, const WriteProgress& progress) {
  AtomicFile output(path);
  encode_safetensors(file, [&](std::string_view bytes) { output.write(bytes); }, progress);
  output.commit();
}

TensorFile read_safetensors(const std::filesystem::path& path) {
  try {
    return read(path);
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + ": cannot be read: " + error.what());
  }
}

}  // namespace misstep
