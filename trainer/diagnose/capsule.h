#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "trainer/diagnose/diagnosis.h"
#include "trainer/storage/safetensors.h"

namespace misstep {

/// A window in which a run turned non-finite, with all that it takes to run that window again.
struct Capsule {
  bool bad_loss = false;  ///< Otherwise only the gradient was bad, which may be any rank's doing.
  int rank = 0;
  int ranks = 1;
  std::int64_t window = 0;
  std::int64_t batch = 0;  ///< That of the first bad loss, or else the window's last.
  Precision precision = Precision::fp32;
  std::string device = "cpu";
  double scale = 1;
  // Of the windows before it, oldest first.
  std::vector<double> losses;
  std::vector<double> norms;
  NamedTensors model;  ///< Parameters and buffers, as the window began.
  std::vector<RecordedPass> passes;
};

/// Writes the file whole or not at all.
void write_capsule(const std::filesystem::path& path, const Capsule& capsule);

/// Throws, with the cause, if the file is cut off, damaged or not from this library. It runs no code from the file.
Capsule read_capsule(const std::filesystem::path& path);

}  // namespace misstep
