#include "trainer/diagnose/capsule.h"

#include <torch/version.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "trainer/storage/crc32.h"
#include "trainer/storage/json_numbers.h"

namespace misstep {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kCapsuleFormat = "1";
constexpr std::string_view kBlankCrc = "00000000";
constexpr std::string_view kModelPrefix = "model.";
constexpr std::array<std::string_view, 3> kPrecisionNames{"fp32", "bf16", "fp16"};

std::string hex_of(std::uint32_t crc) {
  std::array<char, kBlankCrc.size() + 1> digits{};
  std::snprintf(digits.data(), digits.size(), "%08x", crc);
  return digits.data();
}

std::string pass_tensor_name(std::size_t pass, std::size_t tensor) {
  return "pass." + std::to_string(pass) + "." + std::to_string(tensor);
}

Json summary_of(const Capsule& capsule) {
  const auto numbers = [](const std::vector<double>& values) {
    Json list = Json::array();
    for (const double value : values) list.push_back(number_as<Json>(value));
    return list;
  };
  return {{"trigger", capsule.bad_loss ? "loss" : "gradient"},
          {"rank", capsule.rank},
          {"ranks", capsule.ranks},
          {"batch", capsule.batch},
          {"window", capsule.window},
          {"precision", kPrecisionNames.at(static_cast<std::size_t>(capsule.precision))},
          {"device", capsule.device},
          {"scale", number_as<Json>(capsule.scale)},
          {"versions", {{"torch", TORCH_VERSION}, {"compiler", __VERSION__}}},
          {"losses", numbers(capsule.losses)},
          {"norms", numbers(capsule.norms)}};
}

Capsule from_summary(const Json& summary) {
  const auto* precision = std::ranges::find(kPrecisionNames, summary.at("precision").get<std::string>());
  if (precision == kPrecisionNames.end()) throw std::runtime_error("its precision is unknown");
  Capsule capsule{.bad_loss = summary.at("trigger") == "loss",
                  .rank = summary.at("rank"),
                  .ranks = summary.at("ranks"),
                  .window = summary.at("window"),
                  .batch = summary.at("batch"),
                  .precision = static_cast<Precision>(precision - kPrecisionNames.begin()),
                  .device = summary.at("device"),
                  .scale = number_from_json(summary.at("scale"))};
  for (const Json& loss : summary.at("losses")) capsule.losses.push_back(number_from_json(loss));
  for (const Json& norm : summary.at("norms")) capsule.norms.push_back(number_from_json(norm));
  return capsule;
}

/// The CRC covers the header too, with the types and shapes, which the checksum of a safetensors file does not.
void verify_crc(const std::filesystem::path& path, const std::string& stated) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  const std::string key = R"("crc32":")";
  const std::size_t at = bytes.find(key + stated);
  if (at == std::string::npos ||
      hex_of(crc32_of(bytes.replace(at + key.size(), kBlankCrc.size(), kBlankCrc))) != stated) {
    throw std::runtime_error("it is damaged: its checksum is wrong");
  }
}

Capsule parse_capsule(const std::filesystem::path& path, TensorFile file) {
  if (file.metadata["misstep_capsule"] != kCapsuleFormat) {
    throw std::runtime_error("it is not a misstep capsule of format " + std::string(kCapsuleFormat));
  }
  if (file.metadata["producer"] != "libtorch") throw std::runtime_error("it was not saved by a LibTorch program");
  verify_crc(path, file.metadata["crc32"]);

  Capsule capsule = from_summary(Json::parse(file.metadata["summary"]));
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with(kModelPrefix)) capsule.model[name.substr(kModelPrefix.size())] = tensor;
  }
  for (const Json& entry : Json::parse(file.metadata["passes"])) {
    RecordedPass pass{.batch = entry.at("batch"),
                      .first_sample = entry.at("first_sample"),
                      .seed = entry.at("seed"),
                      .gradient = number_from_json(entry.at("gradient"))};
    entry.at("sample_units").get_to(pass.data.sample_units);
    for (std::size_t i = 0; i < entry.at("tensors"); ++i) {
      pass.data.tensors.push_back(file.tensors.at(pass_tensor_name(capsule.passes.size(), i)));
    }
    if (!pass.data.sample_units.empty() && std::ssize(pass.data.sample_units) != pass.data.samples()) {
      throw std::runtime_error("a batch's unit counts do not match its samples");
    }
    capsule.passes.push_back(std::move(pass));
  }
  return capsule;
}

}  // namespace

void write_capsule(const std::filesystem::path& path, const Capsule& capsule) {
  TensorFile file;
  for (const auto& [name, tensor] : capsule.model) file.tensors[std::string(kModelPrefix) + name] = tensor;
  Json passes = Json::array();
  for (const RecordedPass& pass : capsule.passes) {
    const std::vector<at::Tensor>& tensors = pass.data.tensors;
    for (std::size_t i = 0; i < tensors.size(); ++i) file.tensors[pass_tensor_name(passes.size(), i)] = tensors[i];
    passes.push_back({{"batch", pass.batch},
                      {"first_sample", pass.first_sample},
                      {"seed", pass.seed},
                      {"gradient", number_as<Json>(pass.gradient.value_or(capsule.scale))},
                      {"tensors", tensors.size()},
                      {"sample_units", pass.data.sample_units}});
  }
  file.metadata = {{"misstep_capsule", std::string(kCapsuleFormat)},
                   {"producer", "libtorch"},
                   {"crc32", std::string(kBlankCrc)},
                   {"summary", summary_of(capsule).dump()},
                   {"passes", passes.dump()}};
  std::uint32_t crc = 0;
  encode_safetensors(file, [&](std::string_view bytes) { crc = crc32_of(bytes, crc); });
  file.metadata["crc32"] = hex_of(crc);
  write_safetensors(path, file);
}

Capsule read_capsule(const std::filesystem::path& path) {
  TensorFile file = read_safetensors(path);
  try {
    return parse_capsule(path, std::move(file));
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + ": cannot be replayed: " + error.what());
  }
}

}  // namespace misstep
