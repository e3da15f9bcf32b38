#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "trainer/diagnose/diagnosis.h"
#include "trainer/model.h"

namespace misstep {

struct Replay {
  int rank = 0;
  std::int64_t batch = 0;
  std::optional<Diagnosis> diagnosis;  ///< Unset if the window stayed finite this time.
  std::vector<int> ranks_missing;      ///< Those whose capsules were needed, and are not beside this one.
};

/// Loads a capsule's weights and buffers into `model`, and runs its window in this process. If its own rank's batches
/// stay finite, it goes on to the other ranks' capsules of that window. With `trap`, it raises SIGTRAP just before the
/// guilty operation. Throws, with the cause, if the capsule is damaged or of another model.
Replay replay_capsule(const std::filesystem::path& capsule, const Model& model, bool trap = false);

/// A few lines for a person.
std::string to_text(const Replay& replay);

/// If MISSTEP_REPLAY names a capsule, replays it, reports and ends the process. Otherwise it does nothing.
void replay_if_asked(const Model& model);

}  // namespace misstep
