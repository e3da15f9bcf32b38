#include "harness/engine/subjects/program/environment.h"

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <sstream>
#include <stdexcept>

#include "harness/engine/landlock.h"
#include "harness/engine/memory.h"
#include "harness/engine/scratch.h"
#include "harness/support/installation.h"

namespace misstep::engine::program {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnguarded = "MISSTEP_UNGUARDED";

std::string before_own(const std::string& items, const char* name) {
  const char* own = std::getenv(name);
  return own == nullptr || *own == '\0' ? items : items + ":" + own;
}

/// harness/native/follow/ puts them back into the list for each program that is started.
void put_first(const std::string& items, const char* name, Variables& variables) {
  variables[name] = before_own(items, name);
  variables[std::string("MISSTEP_FIRST_IN_") + name] = items;
}

Variables entry_through(const std::string& entry, std::initializer_list<const char*> libraries) {
  const fs::path folder = installation_prefix() / "lib/misstep";
  // The loader cuts LD_PRELOAD at spaces, and would go on without them.
  const bool by_name = folder.string().find(' ') != std::string::npos;
  std::string preload;
  for (const char* name : libraries) {
    if (!fs::exists(folder / name))
      throw std::runtime_error("a part of misstep is missing: " + (folder / name).string());
    preload += (preload.empty() ? "" : ":") + (by_name ? name : (folder / name).string());
  }
  Variables variables;
  put_first(preload, "LD_PRELOAD", variables);
  if (by_name) put_first(folder.string(), "LD_LIBRARY_PATH", variables);
  if (entry.empty()) return variables;
  put_first(python_boot_folder().string(), "PYTHONPATH", variables);
  variables["MISSTEP_ENTRY"] = entry;
  return variables;
}

void prepare_backstop() {
  if (!has_landlock()) {
    std::cerr
        << "warning: this kernel has no Landlock (Linux 5.19 or later), so a static or Go program that the script "
           "starts can write to your real files\n";
  }
  // Landlock can allow only what exists.
  std::istringstream folders(before_own("", kUnguarded));
  std::error_code ignored;
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (folder.starts_with('/')) fs::create_directories(folder, ignored);
  }
}

/// For those that read a variable. misstep/attach/trackers.py overrides what a script passes to them.
Variables without_trackers(const fs::path& own) {
  return {{"WANDB_MODE", "disabled"},          {"COMET_MODE", "DISABLED"},
          {"COMET_START_ONLINE", "0"},         {"COMET_AUTO_LOG_DISABLE", "1"},
          {"NEPTUNE_MODE", "debug"},           {"CLEARML_OFFLINE_MODE", "1"},
          {"SWANLAB_MODE", "disabled"},        {"MLFLOW_TRACKING_URI", "file://" + (own / "mlruns").string()},
          {"MLFLOW_ALLOW_FILE_STORE", "true"}, {"MLFLOW_DISABLE_TELEMETRY", "true"},
          {"HF_HUB_DISABLE_TELEMETRY", "1"}};
}

}  // namespace

Variables python_entry(const std::string& entry) { return entry_through(entry, {"libmisstep-follow.so"}); }

Variables guarded_entry(const std::string& entry, const fs::path& shadow, const fs::path& own) {
  static std::once_flag prepared;
  std::call_once(prepared, prepare_backstop);
  Variables variables = entry_through(entry, {"libmisstep-follow.so", "libmisstep-guard.so"});
  variables.merge(without_trackers(own));
  variables.merge(Variables{{"MISSTEP_SHADOW", shadow.string()},
                            {kUnguarded, before_own(own.string(), kUnguarded)},
                            {kWritableVariable, before_own(scratch_root().string() + ":/dev:/proc:/sys", kUnguarded)},
                            {"PYTHONDONTWRITEBYTECODE", "1"}});
  return variables;
}

void leave_unguarded(const fs::path& folder, Variables& variables) {
  variables[kUnguarded] = variables[kUnguarded].value_or("") + ":" + folder.string();
}

void require_room() {
  require_spare_memory();
  require_scratch_room(/*now=*/false);
}

}  // namespace misstep::engine::program
