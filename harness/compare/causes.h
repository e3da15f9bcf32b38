#pragma once

// Why two updates might differ, from what was measured of each. A cause alone never makes them differ.

#include <string>
#include <vector>

#include "harness/compare/updates.h"

namespace misstep::compare {

struct Cause {
  std::string name;
  std::string text;
};

/// One run's part in a comparison of two updates.
struct Side {
  const Subject& subject;
  const Update& update;

  [[nodiscard]] const std::string& label() const { return subject.label; }
};

/// The most telling first. Ratios within `tolerance` of 1 are taken for equal.
std::vector<Cause> measured_causes(const Side& a, const Side& b, double tolerance);

/// Such as "safe did not apply window 2 (nan_loss injected at batch 9)".
std::string describe_skip(const Subject& subject, const WindowRow& window);

/// Such as "lightning has stopped (patience)".
std::string describe_end(const Subject& subject);

/// Such as "3.1%" and "2.0e-07": a share that may be anything from rounding to all.
std::string share(double value);

}  // namespace misstep::compare
