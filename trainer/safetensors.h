#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace misstep {

using NamedTensors = std::map<std::string, at::Tensor>;

/// A safetensors file: plain data that Python reads too, and whose loading runs no code.
struct TensorFile {
  NamedTensors tensors;
  std::map<std::string, std::string> metadata;
};

/// Writes the file whole or not at all, with a checksum in its metadata, and flushes it to the disk.
void write_safetensors(const std::filesystem::path& path, const TensorFile& file);

/// Returns CPU tensors. Throws, with the cause, if the file is cut off or damaged.
TensorFile read_safetensors(const std::filesystem::path& path);

}  // namespace misstep
