#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "harness/support/installation.h"

namespace misstep {

/// The environment in which misstep-worker loads the LibTorch that it was built for. An installed misstep outlives
/// the PyTorch beside it, so this throws, with advice, where the dynamic loader would fail on a symbol.
class WorkerEnvironment {
 public:
  explicit WorkerEnvironment(const std::filesystem::path& program) {
    const bool ours = program == installation_prefix() / "bin/misstep-worker";
    const std::string folder = ours ? libtorch_folder(program) : "";
    const std::string name = "LD_LIBRARY_PATH";
    const char* others = std::getenv(name.c_str());
    if (!folder.empty())
      search_ = name + '=' + folder + (others != nullptr && *others != 0 ? ':' + std::string(others) : "");
    for (char** entry = environ; *entry != nullptr; ++entry) {
      if (folder.empty() || !std::string_view(*entry).starts_with(name + '=')) entries_.push_back(*entry);
    }
    if (!folder.empty()) entries_.push_back(search_.data());
    entries_.push_back(nullptr);
  }
  WorkerEnvironment(const WorkerEnvironment&) = delete;

  char* const* entries() const { return entries_.data(); }

 private:
  static constexpr const char* kReinstall =
      "install misstep again from its source: `pip install --force-reinstall --no-cache-dir SOURCE`, or with CMake";

  static std::string version_in(const std::filesystem::path& root) {
    std::ifstream file(root / "share/cmake/Torch/TorchConfigVersion.cmake");
    const std::string start = "set(PACKAGE_VERSION \"";
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(start))
        return line.substr(start.size(), line.find_first_not_of("0123456789.", start.size()) - start.size());
    }
    return "";
  }

  static std::string search_path(const std::filesystem::path& root) {
    std::string folders = root / "lib";
    // pip keeps the CUDA runtime in a package beside torch.
    std::error_code absent;
    for (const auto& package : std::filesystem::directory_iterator(root.parent_path() / "nvidia", absent)) {
      folders += ':' + (package.path() / "lib").string();
    }
    return folders;
  }

  /// Empty in a build tree, where the worker's own run path is right.
  static std::string libtorch_folder(const std::filesystem::path& program) {
    if (!std::filesystem::exists(program)) {
      throw std::runtime_error(
          std::string(
              "this misstep tests scripts, but was built without PyTorch and so has no built-in trainer. To get it, "
              "install PyTorch 2.10 or later, and then ") +
          kReinstall);
    }
    std::ifstream record(installation_prefix() / "share/misstep/libtorch.txt");
    std::string wanted;
    std::string library;
    std::string built_in;
    if (!std::getline(record, wanted) || !std::getline(record, library) || !std::getline(record, built_in)) return "";

    const char* chosen = std::getenv("MISSTEP_LIBTORCH");
    const std::filesystem::path root = chosen != nullptr && *chosen != 0 ? chosen : installation_prefix() / built_in;
    const std::string found = version_in(root);
    if (found == wanted && std::filesystem::exists(root / "lib" / library)) return search_path(root);
    const std::string with_cuda = library.find("cuda") != std::string::npos ? " with CUDA" : "";
    throw std::runtime_error("the built-in trainer was built for PyTorch " + wanted + with_cuda + ", but " +
                             root.string() + " holds " + (found.empty() ? "no PyTorch" : "PyTorch " + found) +
                             (found == wanted ? " without it" : "") + ". Install that PyTorch, or " + kReinstall);
  }

  std::string search_;
  std::vector<char*> entries_;
};

}  // namespace misstep
