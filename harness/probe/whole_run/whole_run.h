#pragma once

#include <memory>
#include <optional>

#include "harness/probe/whole_run/mode_log.h"
#include "harness/probe/whole_run/parameter_log.h"
#include "harness/probe/whole_run/sample_log.h"
#include "harness/probe/whole_run/saved_files.h"

namespace misstep::probe {

/// What the probe follows beside the batches and the updates.
struct Probe::WholeRun {
  std::optional<ParameterLog> parameters;
  ModeLog modes;
  SampleLog samples;
  SavedFiles files;
  /// Each loss's hook holds a copy, for as long as the loss or its node lives.
  std::shared_ptr<bool> loss_token = std::make_shared<bool>();
};

}  // namespace misstep::probe
