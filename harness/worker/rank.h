#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "harness/probe/link.h"
#include "harness/scenario/scenario.h"
#include "trainer/distributed/backend.h"
#include "trainer/distributed/communicator.h"

namespace misstep::worker {

/// Where scenarios run that ask for a GPU.
struct Gpus {
  bool built_in = built_with_cuda();
  int (*count)() = cuda_device_count;
  at::Device (*device_for)(int rank) = cuda_device_for;
};

struct RankSetup {
  const Scenario& scenario;
  int rank;
  probe::Link& link;
  std::filesystem::path checkpoint_folder;
  /// Called only if there are several ranks.
  std::function<Communicator&(at::Device)> connect;
  Gpus gpus;
};

/// Trains one rank of a scenario under the probe, up to and including its "end" event.
void run_rank(const RankSetup& setup);

}  // namespace misstep::worker
