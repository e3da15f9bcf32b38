#pragma once

#include <filesystem>

namespace misstep {

/// The folder that holds bin/, lib/ and share/, in the build tree or where misstep is installed.
inline std::filesystem::path installation_prefix() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

/// The folder that holds the Python package `misstep`.
inline std::filesystem::path python_folder() {
  return std::filesystem::weakly_canonical(installation_prefix() / "share/misstep/python");
}

/// With this folder first on PYTHONPATH, every Python that starts calls `start()` of the module that MISSTEP_ENTRY
/// names.
inline std::filesystem::path python_boot_folder() { return python_folder() / "misstep/boot"; }

}  // namespace misstep
