#include "harness/compare/line_up.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "harness/checker/checker.h"
#include "harness/support/text.h"
#include "trainer/presets.h"

namespace misstep::compare {
namespace {

namespace fs = std::filesystem;

/// A matrix over the presets has put the overriding one into the name.
std::string without_assignment(std::string name, const std::string& assignment) {
  for (const std::string& part : {"[" + assignment + "]", "," + assignment, assignment + ","}) {
    if (const std::size_t at = name.rfind(part); at != std::string::npos) return name.erase(at, part.size());
  }
  return name;
}

/// before/train.json and after/train.json are both called "train", and are told apart by their folders.
void make_names_unique(std::vector<SuiteEntry>& entries) {
  std::map<std::string, std::set<fs::path>> files_of_name;
  for (const SuiteEntry& entry : entries) files_of_name[entry.scenario.name].insert(entry.file);
  std::set<std::string> taken;
  for (SuiteEntry& entry : entries) {
    std::string& name = entry.scenario.name;
    if (files_of_name[name].size() > 1)
      name = fs::path(entry.file).replace_extension().string() + name.substr(std::min(name.rfind('['), name.size()));
    const std::string stem = name;
    for (int copy = 2; !taken.insert(name).second; ++copy) name = fmt::format("{}#{}", stem, copy);
  }
}

std::vector<Contender> load(const std::vector<fs::path>& paths, std::vector<Override> overrides,
                            const Selector& selector, const std::string& preset_name) {
  const std::string assignment = preset_name.empty() ? "" : "trainer.preset=" + preset_name;
  if (!assignment.empty()) overrides.push_back(parse_override(assignment, "--presets " + preset_name));
  std::vector<SuiteEntry> entries;
  // One by one, since a suite drops a file that is named twice, which is how to ask whether a run repeats.
  for (const fs::path& path : paths)
    std::ranges::move(load_suite({path}, overrides, checker::property_names()), std::back_inserter(entries));
  for (SuiteEntry& entry : entries) {
    if (assignment.empty()) break;
    if (entry.scenario.program) {
      throw InputError({entry.file.string()}, "a preset cannot change what a script does",
                       "compare two scenarios, each with its own \"command\"");
    }
    entry.scenario.name = without_assignment(entry.scenario.name, assignment);
  }
  make_names_unique(entries);
  std::vector<Contender> contenders;
  for (const SuiteEntry& entry : select(std::move(entries), selector))
    contenders.push_back({entry, entry.scenario.name, assignment});
  return contenders;
}

/// The scenarios of one matrix are told apart by what is in their brackets.
Heat heat_of(std::vector<Contender> contenders) {
  const std::string opening = contenders.front().label.substr(0, contenders.front().label.find('[') + 1);
  const auto of_matrix = [&](const Contender& one) {
    return one.label.starts_with(opening) && one.label.ends_with(']');
  };
  if (opening.empty() || !std::ranges::all_of(contenders, of_matrix)) return {"", std::move(contenders)};
  for (Contender& one : contenders) one.label = one.label.substr(opening.size(), one.label.size() - opening.size() - 1);
  return {opening.substr(0, opening.size() - 1), std::move(contenders)};
}

[[noreturn]] void too_few(std::size_t found) {
  throw InputError({"misstep compare"}, fmt::format("there is {} scenario to compare", found == 0 ? "no" : "only one"),
                   "name two or more, or one and --presets safe,lightning");
}

}  // namespace

std::vector<std::string> parse_presets(const std::string& list) {
  std::vector<std::string> known = names_in(presets());
  if (list == "all") return known;
  const Place place{"--presets " + shell_word(list)};
  std::vector<std::string> chosen;
  std::istringstream words(list + ",");
  for (std::string word; std::getline(words, word, ',');) {
    const std::string name(trim(word));
    if (std::ranges::count(known, name) == 0)
      throw InputError(place, "unknown preset " + in_quotes(name), suggest(name, known));
    if (std::ranges::count(chosen, name) > 0) throw InputError(place, in_quotes(name) + " is named twice");
    chosen.push_back(name);
  }
  return chosen;
}

std::vector<Heat> line_up(const std::vector<fs::path>& paths, const std::vector<Override>& overrides,
                          const Selector& selector, const std::vector<std::string>& preset_names) {
  if (preset_names.size() < 2) {
    std::vector<Contender> contenders = load(paths, overrides, selector, preset_names.empty() ? "" : preset_names[0]);
    if (contenders.size() < 2) too_few(contenders.size());
    return {heat_of(std::move(contenders))};
  }
  std::vector<Heat> heats;
  for (const std::string& preset_name : preset_names) {
    std::vector<Contender> contenders = load(paths, overrides, selector, preset_name);
    if (contenders.empty()) too_few(0);
    heats.resize(contenders.size());
    for (std::size_t i = 0; i < heats.size(); ++i) {
      Contender& contender = contenders[i];
      heats[i].name = std::exchange(contender.label, preset_name);
      contender.entry.scenario.name += "[" + contender.assignment + "]";
      heats[i].contenders.push_back(std::move(contender));
    }
  }
  return heats;
}

}  // namespace misstep::compare
