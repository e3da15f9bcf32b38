#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace misstep {

using NamedTensors = std::map<std::string, at::Tensor>;

/// A safetensors file: plain data that Python reads too, and whose loading runs no code.
struct TensorFile {
  NamedTensors tensors;
  std::map<std::string, std::string> metadata;
};

/// Why `stored` cannot be copied into `live`, if it cannot.
std::optional<std::string> find_misfit(const NamedTensors& stored, const NamedTensors& live);

/// Called after each piece of a file, with the bytes written so far and in all.
using WriteProgress = std::function<void(std::size_t written, std::size_t total)>;

/// Hands the file's bytes to `write`, in pieces and in order. It adds a checksum to the metadata.
void encode_safetensors(const TensorFile& file, const std::function<void(std::string_view)>& write,
                        const WriteProgress& progress = {});

/// Writes the file whole or not at all, with a checksum in its metadata, and flushes it to the disk.
void write_safetensors(const std::filesystem::path& path, const TensorFile& file, const WriteProgress& progress = {});

/// Returns CPU tensors. Throws, with the cause, if the file is cut off or damaged.
TensorFile read_safetensors(const std::filesystem::path& path);

}  // namespace misstep
