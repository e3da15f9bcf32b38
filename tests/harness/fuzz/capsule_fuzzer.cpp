#include <fmt/format.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "harness/capsule/capsule.h"
#include "harness/capsule/diagnosis.h"
#include "harness/capsule/stored_report.h"
#include "tests/harness/fuzz/json_mutator.h"
#include "trainer/storage/crc32.h"

namespace misstep {
namespace {

/// A file with this header, and the length and the checksum that no mutation would get right.
std::string sealed(const std::string& header, std::size_t tensor_bytes) {
  const std::uint64_t length = header.size();
  std::string bytes(sizeof length, '\0');
  std::memcpy(bytes.data(), &length, sizeof length);
  bytes += header + std::string(tensor_bytes, '\0');
  constexpr std::string_view kBlank = R"("crc32":"00000000)";
  const std::size_t blank = bytes.find(kBlank);
  if (blank != std::string::npos) bytes.replace(blank + kBlank.size() - 8, 8, fmt::format("{:08x}", crc32_of(bytes)));
  return bytes;
}

std::string header_with_summary(const std::string& summary) {
  const nlohmann::json metadata{
      {"crc32", "00000000"}, {"misstep_capsule", "1"}, {"producer", "python"}, {"summary", summary}};
  return nlohmann::json{{"__metadata__", metadata}}.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void replay(const std::string& bytes, const std::string& answer) {
  try {
    const capsule::Capsule found = capsule::parse_capsule(bytes, {"fuzz.capsule"});
    const capsule::Diagnosis diagnosis = capsule::parse_diagnosis(answer, found);
    capsule::result_of(Scenario{}, found, diagnosis);
    capsule::tell(found, diagnosis);
    fuzzing::demand(nlohmann::json::accept(diagnosis.json()), "the diagnosis is not JSON");
  } catch (const InputError&) {
    return;
  }
}

void split_command(const std::string& command) {
  try {
    fuzzing::demand(!capsule::replay_arguments(command, {"report.json"}).empty(), "an empty command was accepted");
  } catch (const InputError&) {
    return;
  }
}

}  // namespace
}  // namespace misstep

// The input is tried as a whole capsule, as its header, as its summary and the replayed program's answer, and as
// the replay command of a report.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace misstep;
  const std::string text = fuzzing::text_of(data, size);
  replay(text, "{}");
  replay(sealed(text, /*tensor_bytes=*/8), "{}");
  replay(sealed(header_with_summary(text), /*tensor_bytes=*/0), text);
  split_command(text);
  return 0;
}
