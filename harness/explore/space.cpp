#include "harness/explore/space.h"

#include <algorithm>
#include <utility>

#include "harness/checker/checker.h"
#include "harness/explore/keys.h"
#include "harness/explore/scenario_text.h"
#include "harness/scenario/inheritance.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/text.h"

namespace misstep::explore {
namespace {

void note_files(const Node& node, std::vector<std::filesystem::path>& files) {
  if (node.place.line > 0 && std::ranges::count(files, std::filesystem::path(node.place.source)) == 0)
    files.emplace_back(node.place.source);
  for (const Node& child : node.children) note_files(child, files);
}

Node document_behind(const SuiteEntry& entry, const std::vector<Override>& overrides) {
  for (Variant& variant : expand(load_with_bases(entry.file), overrides)) {
    if (entry.name_in_file.empty() || entry.name_in_file.ends_with(variant.label)) return std::move(variant.document);
  }
  throw InputError({entry.file.string()}, "the file changed while it was being read");
}

}  // namespace

void set_json(Node& document, std::string_view path, std::string_view json) {
  const std::string source = "misstep explore";
  merge_at(document, path, {source}, parse_document(json, source, /*has_lines=*/false));
}

Space::Space(const SuiteEntry& entry, const std::vector<Override>& overrides, std::vector<std::string> kept)
    : scenario_(entry.scenario),
      document_(document_behind(entry, overrides)),
      kept_(std::move(kept)),
      files_{entry.file} {
  for (const Override& override : overrides) kept_.push_back(override.path);
  const Node file = load_with_bases(entry.file);
  if (const Node* matrix = file.find("matrix")) {
    for (const Node& axis : matrix->children) kept_.push_back(axis.key);
  }
  note_files(document_, files_);
  // These speak of the scenario's own plan, and would be untrue of any other.
  Node unused;
  for (const char* key : {"name", "about", "tags", "faults", "expect", "rerun"}) document_.extract(key, unused);
  if (const auto& data = scenario_.workload.data) {
    files_.emplace_back(*data);
    set_json(document_, "workload.data", json_of(*data));
  }
  if (scenario_.program) set_json(document_, "directory", json_of(scenario_.program.directory));
}

bool Space::is_open(std::string_view path, Reach reach) const {
  if (scenario_.program || std::ranges::count(kept_, path) > 0) return false;
  if (reach == Reach::same_shape && std::ranges::count(kShapeKeys, path) > 0) return false;
  for (std::size_t dot = path.find('.'); dot != std::string_view::npos; dot = path.find('.', dot + 1)) {
    const Node* holder = document_.find(path.substr(0, dot));
    if (holder != nullptr && !holder->is<Node::Object>()) return false;
    if (writes(path) && std::ranges::count(kept_, path.substr(0, dot)) > 0) return false;
  }
  return !writes(path) || (reach == Reach::other_runs && std::ranges::count(kRunKeys, path) > 0);
}

bool Space::has_foreign_preset() const {
  const Node* preset = document_.find("trainer.preset");
  return preset != nullptr && preset->is<std::string>() && folded(std::get<std::string>(preset->value)) != "safe";
}

Node Space::document_of(const Case& point) const {
  Node document = document_;
  for (const Setting& setting : point.settings) set_json(document, setting.path, setting.json);
  if (!point.faults.empty()) set_json(document, "faults", json_of(point.faults));
  return document;
}

Scenario Space::read(const Node& document) const {
  Scenario scenario = read_scenario(document);
  // The loader has counted the file's rows.
  if (scenario.workload.data && document.find("workload.samples") == nullptr)
    scenario.workload.samples = scenario_.workload.samples;
  check_scenario(scenario, document, checker::property_names());
  scenario.name = scenario_.name;
  scenario.tags = scenario_.tags;
  return scenario;
}

std::optional<Scenario> Space::scenario_of(const Case& point) const {
  try {
    Scenario scenario = read(document_of(point));
    scenario.rerun = point.rerun;
    return scenario;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace misstep::explore
