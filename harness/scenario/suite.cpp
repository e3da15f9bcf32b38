#include "harness/scenario/suite.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "harness/scenario/data_file.h"
#include "harness/scenario/inheritance.h"
#include "harness/scenario/scenario_json.h"
#include "harness/scenario/validation.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep {
namespace {

namespace fs = std::filesystem;

void add_files_under(const fs::path& folder, std::set<fs::path>& files) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().filename().string().find_first_of("._") == 0) continue;
    std::error_code ignored;
    if (!entry->is_directory(ignored)) {
      if (folded(entry->path().extension().string()) == ".json") files.insert(entry->path());
    } else if (!entry->is_symlink(ignored)) {
      add_files_under(entry->path(), files);
    }
  }
  if (error) throw InputError({folder.string()}, "cannot read this folder: " + error.message());
}

class Loader {
 public:
  Loader(const std::vector<Override>& overrides, const std::vector<std::string>& properties)
      : overrides_(overrides), properties_(properties) {}

  void add_file(const fs::path& file, const fs::path& name_from) {
    const Node document = load_with_bases(file);
    std::error_code ignored;
    if (!files_.insert(fs::absolute(file, ignored).lexically_normal()).second) return;
    const std::vector<Variant> variants = expand(document, overrides_);
    for (const Variant& variant : variants) {
      Scenario scenario = read_scenario(variant.document);
      if (scenario.workload.data) resolve_data(scenario.workload, variant.document);
      check_scenario(scenario, variant.document, properties_);
      const auto name_if_from = [&](fs::path path) {
        return (scenario.name.empty() ? path.replace_extension().string() : scenario.name) +
               hide_secrets(variant.label);
      };
      std::string name_in_file = variants.size() > 1 ? name_if_from(file.filename()) : "";
      scenario.name = unique(name_if_from(name_from));
      suite_.push_back({std::move(scenario), file, std::move(name_in_file)});
    }
  }

  std::vector<SuiteEntry> take() { return std::move(suite_); }

 private:
  struct Shape {
    std::int64_t rows = 0;
    std::int64_t columns = 0;
  };

  /// Reads the file now, so that a mistake in it stops the command before anything has run.
  void resolve_data(Workload& workload, const Node& document) {
    const Place& place = document.place_of("workload.data");
    if (workload.model == ModelKind::ctc || workload.model == ModelKind::detector) {
      throw InputError(place, fmt::format("the {} model has synthetic data only", name_of(workload.model)),
                       "mlp and snn read CSV, and lm reads text");
    }
    const fs::path path = beside(place, *workload.data);
    const std::int64_t length = workload.model == ModelKind::lm ? workload.sample_length() : 0;
    auto& [rows, columns] = shapes_[{path, length, workload.table}];
    if (rows == 0 && length > 0) rows = std::ssize(read_sequences(path, place, length));
    if (rows == 0) {
      const Table table = read_table(path, place, workload.table);
      rows = std::ssize(table.labels);
      columns = table.columns;
    }
    check_model_size(workload, columns, document);
    const std::int64_t training_rows = rows - held_out_rows(rows, workload.holdout);
    if (training_rows < 1)
      throw InputError(document.place_of("workload.holdout"), "the holdout leaves no row to train on");
    if (document.find("workload.samples") == nullptr) workload.samples = training_rows;
    workload.data = fs::absolute(path).string();
  }

  std::string unique(const std::string& name) {
    std::string candidate = name;
    for (int copy = 2; !names_.insert(candidate).second; ++copy) candidate = fmt::format("{}#{}", name, copy);
    return candidate;
  }

  const std::vector<Override>& overrides_;
  const std::vector<std::string>& properties_;
  std::vector<SuiteEntry> suite_;
  std::set<fs::path> files_;
  std::set<std::string> names_;
  std::map<std::tuple<fs::path, std::int64_t, TableFormat>, Shape> shapes_;
};

}  // namespace

Override parse_override(const std::string& assignment, const std::string& option) {
  const std::size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    throw InputError({option}, "expected KEY=VALUE", "for example: --set trainer.precision=fp16");
  }
  const std::string text = assignment.substr(equals + 1);
  Override result{folded(assignment.substr(0, equals)), {.value = text, .place = {option}}};
  try {
    result.value = parse_document(text, option, /*has_lines=*/false);
  } catch (const InputError&) {
    if (text.find_first_of("[{\"") == 0) throw;
  }
  fold_keys(result.value);
  return result;
}

std::vector<SuiteEntry> load_suite(const std::vector<fs::path>& paths, const std::vector<Override>& overrides,
                                   const std::vector<std::string>& properties) {
  Loader loader(overrides, properties);
  for (const fs::path& path : paths) {
    std::error_code ignored;
    if (!fs::is_directory(path, ignored)) {
      loader.add_file(path, path.filename());
      continue;
    }
    std::set<fs::path> files;
    add_files_under(path, files);
    for (const fs::path& file : files) loader.add_file(file, file.lexically_relative(path));
  }
  return loader.take();
}

std::vector<SuiteEntry> select(std::vector<SuiteEntry> suite, const Selector& selector) {
  // A matrix's names hold brackets, so a filter that is some scenario's exact name is not taken for a glob.
  std::set<std::string> names;
  for (const SuiteEntry& entry : suite) names.insert(entry.scenario.name);

  std::vector<SuiteEntry> chosen;
  int matched = 0;
  for (SuiteEntry& entry : suite) {
    const Scenario& scenario = entry.scenario;
    const auto matches = [&](const std::string& filter) {
      return names.contains(filter) ? filter == scenario.name : fnmatch(filter.c_str(), scenario.name.c_str(), 0) == 0;
    };
    if (!selector.filters.empty() && std::ranges::none_of(selector.filters, matches)) continue;
    const auto tagged = std::ranges::find_first_of(scenario.tags, selector.tags, {}, folded, folded);
    if (!selector.tags.empty() && tagged == scenario.tags.end()) continue;
    if (matched++ % selector.shards == selector.shard - 1) chosen.push_back(std::move(entry));
  }
  return chosen;
}

}  // namespace misstep
