#include "harness/engine/subjects/program/environment.h"

#include <cstdlib>
#include <stdexcept>

#include "harness/support/installation.h"

namespace misstep::engine::program {
namespace {

std::string value_or(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::string before_own(const std::string& item, const char* name) {
  const std::string own = value_or(name, "");
  return own.empty() ? item : item + ":" + own;
}

/// Otherwise every case would download its model anew.
std::string download_caches() {
  const std::string cache = value_or("XDG_CACHE_HOME", value_or("HOME", "/nonexistent") + "/.cache");
  const std::string hub = value_or("HF_HOME", cache + "/huggingface");
  return value_or("HF_HUB_CACHE", hub + "/hub") + ":" + value_or("HF_XET_CACHE", hub + "/xet") + ":" +
         value_or("HF_DATASETS_CACHE", hub + "/datasets") + ":" + value_or("TORCH_HOME", cache + "/torch") + "/hub";
}

}  // namespace

Variables file_shadow(const std::filesystem::path& shadow, const std::filesystem::path& scratch) {
  const std::filesystem::path library = installation_prefix() / "lib/misstep/libmisstep-guard.so";
  if (!std::filesystem::exists(library)) throw std::runtime_error("the file shadow is missing: " + library.string());
  Variables variables{
      {"MISSTEP_SHADOW", shadow.string()},
      {"MISSTEP_UNGUARDED", before_own(scratch.string() + ":" + download_caches(), "MISSTEP_UNGUARDED")},
      {"LD_PRELOAD", before_own(library.string(), "LD_PRELOAD")},
      {"PYTHONDONTWRITEBYTECODE", "1"}};
  // The loader cuts LD_PRELOAD at spaces, and would go on without the file shadow.
  if (library.string().find(' ') != std::string::npos) {
    variables["LD_PRELOAD"] = before_own(library.filename().string(), "LD_PRELOAD");
    variables["LD_LIBRARY_PATH"] = before_own(library.parent_path().string(), "LD_LIBRARY_PATH");
  }
  return variables;
}

Variables without_trackers(const std::filesystem::path& scratch) {
  return {{"WANDB_MODE", "disabled"},       {"COMET_MODE", "DISABLED"},
          {"COMET_START_ONLINE", "0"},      {"COMET_AUTO_LOG_DISABLE", "1"},
          {"NEPTUNE_MODE", "debug"},        {"CLEARML_OFFLINE_MODE", "1"},
          {"SWANLAB_MODE", "disabled"},     {"MLFLOW_TRACKING_URI", "file://" + (scratch / "mlruns").string()},
          {"HF_HUB_DISABLE_TELEMETRY", "1"}};
}

Variables python_entry(const std::string& entry) {
  return {{"PYTHONPATH", before_own(python_boot_folder().string(), "PYTHONPATH")}, {"MISSTEP_ENTRY", entry}};
}

}  // namespace misstep::engine::program
