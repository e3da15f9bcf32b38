#pragma once

#include "harness/worker/rank.h"

namespace misstep::worker {

/// Forks ranks for the engine, which is at the other end of the socket on standard input, until that closes.
/// harness/engine/subjects/builtin/worker.h has the protocol.
void serve(const Gpus& gpus = {});

}  // namespace misstep::worker
