#include <fmt/format.h>

#include <array>
#include <iostream>

#include "harness/checker/property.h"
#include "harness/cli/commands.h"
#include "harness/cli/suite_options.h"
#include "harness/scenario/defects.h"
#include "harness/support/text.h"
#include "trainer/presets.h"

namespace misstep::cli {
namespace {

using Rows = std::vector<std::pair<std::string, std::string>>;

template <typename Catalogue, typename Text>
Rows rows_of(const Catalogue& catalogue, Text text) {
  Rows rows;
  for (const auto& entry : catalogue) rows.emplace_back(entry.name, entry.*text);
  return rows;
}

Rows scenario_rows(const SuiteOptions& options) {
  Rows rows;
  for (const SuiteEntry& entry : select(load_scenarios(options), selector_of(options))) {
    const std::string& about = entry.scenario.about;
    const std::size_t sentence_end = about.find(". ");
    rows.emplace_back(printable(entry.scenario.name),
                      printable(about.substr(0, sentence_end + (sentence_end < about.size()))));
  }
  return rows;
}

struct Kind {
  std::string_view name;
  Rows (*rows)(const SuiteOptions&);
};

constexpr std::array kKinds{
    Kind{"scenarios", scenario_rows},
    Kind{"faults", [](const SuiteOptions&) { return rows_of(kFaultCatalogue, &FaultInfo::effect); }},
    Kind{"properties",
         [](const SuiteOptions&) { return rows_of(checker::properties(), &checker::Property::statement); }},
    Kind{"presets", [](const SuiteOptions&) { return rows_of(presets(), &Preset::about); }},
    Kind{"defects", [](const SuiteOptions&) { return rows_of(kDefectCatalogue, &DefectInfo::mistake); }},
};

/// One line for each, so that grep and cut work on it.
void print(const Rows& rows) {
  constexpr std::size_t kWidestColumn = 48;
  std::size_t width = 0;
  for (const auto& [name, text] : rows) width = std::min(std::max(width, name.size()), kWidestColumn);
  for (const auto& [name, text] : rows) std::cout << trim(fmt::format("{:<{}}  {}", name, width, text)) << '\n';
}

int list(SuiteOptions options) {
  if (options.paths.empty() && options.filters.empty() && options.tags.empty() && !options.shard) {
    for (const Kind& kind : kKinds) {
      std::cout << (&kind == kKinds.data() ? "" : "\n") << kind.name << ":\n";
      print(kind.rows(options));
    }
    return kPassed;
  }
  const std::string first = options.paths.empty() ? "" : options.paths.front();
  const auto* kind = std::ranges::find(kKinds, first, &Kind::name);
  if (kind != kKinds.end()) {
    options.paths.erase(options.paths.begin());
    if (kind != kKinds.begin() && !options.paths.empty())
      throw InputError({options.paths[0]}, "only scenarios are listed from a path");
  } else if (!first.empty() && first.find_first_of("./") == std::string::npos && !std::filesystem::exists(first)) {
    throw InputError({"list"}, fmt::format("{} is neither a path nor a kind of thing to list", in_quotes(first)),
                     suggest(first, names_in(kKinds)));
  }
  print(kind != kKinds.end() ? kind->rows(options) : scenario_rows(options));
  return kPassed;
}

}  // namespace

Action list_command(Arguments& arguments) {
  const auto options = std::make_shared<SuiteOptions>();
  arguments.positionals("WHAT", options->paths, "One of those five, or scenario files and folders");
  options->declare_selection(arguments);
  return [options] { return list(*options); };
}

}  // namespace misstep::cli
