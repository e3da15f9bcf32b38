#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iostream>
#include <utility>

#include "harness/checker/property.h"
#include "harness/cli/commands.h"
#include "harness/cli/suite_options.h"
#include "harness/scenario/defects.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/text.h"
#include "trainer/presets.h"

namespace misstep::cli {
namespace {

void title(std::string_view name, std::string_view kind, std::string_view text) {
  std::cout << fmt::format("{} ({})\n\n  {}\n\n", printable(name), kind, wrapped(printable(text), 2));
}

void row(std::string_view label, std::string_view text) {
  if (!text.empty()) std::cout << fmt::format("  {:<12}{}\n", label, wrapped(printable(text), 14));
}

void tell(const checker::Property& property) {
  std::vector<std::string_view> defects;
  for (const DefectInfo& defect : kDefectCatalogue) {
    if (defect.caught_by == property.name) defects.push_back(defect.name);
  }
  title(property.name, fmt::format("{} property", property.kind), property.statement);
  row("method:", property.method);
  row("usual fix:", property.fix);
  row("catches:", fmt::format("{}", fmt::join(defects, ", ")));
}

void tell(const FaultInfo& fault) {
  title(fault.name, "fault", fault.effect);
  row("where:", R"(`batch` and `rank`: a number, a list, {"from": 5, "to": 9} or "all" (default).)");
  row("options:", fault.options);
}

void tell(const Preset& found) {
  title(found.name, "preset", found.about);
  const std::string in_fp32 = to_json(preset(found.name));
  std::cout << in_fp32 << '\n';
  for (const Precision precision : {Precision::bf16, Precision::fp16}) {
    std::string lines = to_json(preset(found.name, precision));
    for (std::size_t start = 0, end = 0; (end = lines.find('\n', start)) != std::string::npos; start = end + 1) {
      const std::string line = lines.substr(start, end - start - 1);
      if (in_fp32.find(line) == std::string::npos && line.find("\"precision\"") == std::string::npos) {
        std::cout << fmt::format("in {}: {}\n", name_of(precision), trim(line));
      }
    }
  }
}

void tell(const DefectInfo& defect) {
  title(defect.name, "defect", defect.mistake);
  row("trigger:", defect.trigger);
  row("caught by:", defect.caught_by);
}

void tell(const SuiteEntry& entry) {
  const Scenario& scenario = entry.scenario;
  std::vector<std::string_view> faults;
  faults.reserve(scenario.faults.size());
  for (const Fault& fault : scenario.faults) faults.push_back(name_of(fault.kind));
  title(scenario.name, "scenario", scenario.about);
  row("command:", fmt::format("{}", fmt::join(scenario.program.command, " ")));
  row("faults:", fmt::format("{}", fmt::join(faults, ", ")));
  row("defect:", scenario.defect.value_or(""));
  row("outcome:", scenario.expect.outcome ? name_of(*scenario.expect.outcome) : "completed or stopped");
  row("violates:",
      scenario.expect.violated.empty() ? "nothing" : fmt::format("{}", fmt::join(scenario.expect.violated, ", ")));
  std::cout << fmt::format("  {:<12}{}\n", "run:", command_to_repeat(entry, {}));
}

int explain(const std::string& name) {
  std::vector<std::string> known;
  const auto tell_from = [&](const auto& catalogue) {
    for (const auto& entry : catalogue) {
      if (known.emplace_back(entry.name) != name) continue;
      tell(entry);
      return true;
    }
    return false;
  };
  if (tell_from(checker::properties()) || tell_from(kFaultCatalogue) || tell_from(presets()) ||
      tell_from(kDefectCatalogue)) {
    return kPassed;
  }

  std::error_code ignored;
  const bool is_file = std::filesystem::is_regular_file(name, ignored);
  bool found = false;
  for (const SuiteEntry& entry : load_scenarios({.paths = is_file ? std::vector{name} : std::vector<std::string>()})) {
    const std::string& candidate = known.emplace_back(entry.scenario.name);
    if (!is_file && candidate != name && !candidate.starts_with(name + "[")) continue;
    if (std::exchange(found, true)) std::cout << '\n';
    tell(entry);
  }
  if (found) return kPassed;
  throw InputError({"explain"}, "nothing is named " + in_quotes(name),
                   std::string(trim(suggest(name, known) + " `misstep list` shows every name")));
}

}  // namespace

Action explain_command(Arguments& arguments) {
  const auto name = std::make_shared<std::string>();
  arguments.positional("NAME", *name, "Its name");
  return [name] { return explain(*name); };
}

}  // namespace misstep::cli
