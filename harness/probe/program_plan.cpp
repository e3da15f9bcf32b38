#include "harness/probe/program_plan.h"

#include <fstream>
#include <stdexcept>
#include <string>

#include "harness/scenario/scenario_json.h"
#include "harness/support/text.h"

namespace misstep::probe {
namespace {

/// A loop that has not stepped by then never will.
constexpr std::int64_t kMostBatchesWithoutUpdates = 5000;
constexpr const char* kStarvedMark = "starved";

const Node& entry_of(const Node& plan, const char* key) {
  const Node* entry = plan.find(key);
  if (entry == nullptr) throw std::runtime_error(std::string("misstep's plan has no \"") + key + "\"");
  return *entry;
}

std::optional<double> number_in(const Node& plan, const char* key) {
  const Node& entry = entry_of(plan, key);
  if (entry.is<std::uint64_t>()) return static_cast<double>(std::get<std::uint64_t>(entry.value));
  return entry.is<double>() ? std::optional(std::get<double>(entry.value)) : std::nullopt;
}

}  // namespace

ProgramPlan ProgramPlan::load(const std::filesystem::path& folder) {
  const std::string path = folder / "plan.json";
  const Node keys = parse_document(read_text_file(path, {path}, UINTMAX_MAX), path);
  const auto count = [&](const char* key) { return static_cast<std::int64_t>(number_in(keys, key).value()); };
  const auto flag = [&](const char* key) { return std::get<bool>(entry_of(keys, key).value); };
  ProgramPlan plan{.faults = read_scenario(entry_of(keys, "scenario")).faults,
                   .scale_factor = number_in(keys, "scale_factor").value(),
                   .worsens = flag("worsens"),
                   .batches = count("batches"),
                   .updates = count("updates"),
                   .least_batches = count("least_batches"),
                   .work = number_in(keys, "work")};
  if (!flag("spoils")) return plan;
  std::ifstream starved(std::filesystem::path(std::get<std::string>(entry_of(keys, "learned").value)) / kStarvedMark);
  for (std::size_t place = 0; starved >> place;) plan.spoilt.push_back(place);
  return plan;
}

void ProgramPlan::mark_starved(const std::filesystem::path& folder, const std::vector<std::size_t>& places) {
  if (places.empty()) return;
  std::ofstream file(folder / kStarvedMark);
  for (const std::size_t place : places) file << place << '\n';
}

bool ProgramPlan::is_spent(std::int64_t batches_run, std::int64_t updates_made, double work_done) const {
  const bool has_worked = work && work_done >= *work && batches_run >= least_batches;
  return (batches_run >= batches || has_worked) &&
         (updates_made >= updates || batches_run >= kMostBatchesWithoutUpdates);
}

}  // namespace misstep::probe
