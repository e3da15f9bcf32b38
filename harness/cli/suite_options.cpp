#include "harness/cli/suite_options.h"

#include <sched.h>

#include <sstream>

#include "harness/checker/checker.h"
#include "harness/support/installation.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep::cli {
namespace {

namespace fs = std::filesystem;

fs::path shipped_suite() {
  const fs::path suite = fs::weakly_canonical(installation_prefix() / "share/misstep/scenarios");
  if (!fs::is_directory(suite)) {
    throw InputError({suite.string()}, "the shipped scenarios are not here", "name a scenario file or folder");
  }
  const fs::path relative = suite.lexically_relative(fs::current_path());
  return relative.empty() || *relative.begin() == ".." ? suite : relative;
}

struct Setting {
  std::string flag;
  std::string argument;
  std::string key;  ///< With its "=", unless the argument has it.

  [[nodiscard]] std::string as_typed() const { return flag + " " + shell_word(hide_secrets(argument)); }
};

std::vector<Setting> settings_of(const SuiteOptions& options) {
  std::vector<Setting> settings;
  settings.reserve(options.sets.size());
  for (const std::string& assignment : options.sets) settings.push_back({"--set", assignment});
  if (options.seed) settings.push_back({"--seed", *options.seed, "seed="});
  if (options.device) settings.push_back({"--device", *options.device, "device="});
  if (options.timeout) settings.push_back({"--timeout", *options.timeout, "timeout="});
  return settings;
}

}  // namespace

void SuiteOptions::declare_selection(Arguments& arguments) {
  arguments.repeatable("--filter", "GLOB", filters, "Only scenarios whose name matches; may be repeated");
  arguments.repeatable("--tag", "TAG", tags, "Only scenarios with this tag; may be repeated");
  arguments.option("--shard", "I/N", shard, "Only the I-th of N parts, from 1");
}

void SuiteOptions::declare_overrides(Arguments& arguments) {
  arguments.repeatable("--set", "KEY=VALUE", sets, "Override a key, such as trainer.precision=fp16; may be repeated");
  arguments.option("--seed", "N", seed, "Override every scenario's seed");
  arguments.option("--device", "cpu|cuda", device, "The device for scenarios that name none (default: cpu)");
  arguments.option("--timeout", "SECONDS", timeout, "The limit for one run of a scenario (default: 300)");
}

void declare_jobs(Arguments& arguments, std::optional<int>& jobs) {
  arguments.number("-j,--jobs", jobs, 1, 1024, "Scenarios to run at once (default: one for each core)");
}

int available_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

std::string typed_overrides(const SuiteOptions& options) {
  std::string words;
  for (const Setting& setting : settings_of(options)) words += " " + setting.as_typed();
  return words;
}

std::vector<Override> overrides_of(const SuiteOptions& options) {
  std::vector<Override> overrides;
  for (const Setting& setting : settings_of(options)) {
    overrides.push_back(parse_override(setting.key + setting.argument, setting.as_typed()));
    // A scenario that names its device needs that one.
    overrides.back().only_if_unset = setting.flag == "--device";
  }
  return overrides;
}

std::vector<SuiteEntry> load_scenarios(const SuiteOptions& options) {
  const std::vector<Override> overrides = overrides_of(options);
  std::vector<fs::path> paths(options.paths.begin(), options.paths.end());
  if (paths.empty()) paths.push_back(shipped_suite());
  return load_suite(paths, overrides, checker::property_names());
}

Selector selector_of(const SuiteOptions& options) {
  Selector selector{options.filters, options.tags};
  if (!options.shard) return selector;
  std::istringstream text(*options.shard);
  char slash = 0;
  text >> selector.shard >> slash >> selector.shards;
  if (text.fail() || !text.eof() || slash != '/' || selector.shard < 1 || selector.shard > selector.shards) {
    throw InputError({"--shard " + shell_word(*options.shard)}, "expected I/N, with I from 1 to N",
                     "for example: --shard 1/4");
  }
  return selector;
}

std::string path_word(const std::string& path) { return shell_word(path.starts_with('-') ? "./" + path : path); }

std::string command_to_repeat(const SuiteEntry& entry, const SuiteOptions& options) {
  std::string command = "misstep run " + path_word(entry.file.string());
  if (!entry.name_in_file.empty()) command += " --filter=" + shell_word(entry.name_in_file);
  return command + typed_overrides(options);
}

}  // namespace misstep::cli
