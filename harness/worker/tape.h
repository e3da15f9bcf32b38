#pragma once

// A tape holds a scenario and all that one rank received from its peers, so that the rank can run again alone.
//
// It is the line "misstep-tape 1 RANK", the scenario as one line of JSON, and then the raw bytes of each collective's
// result, in the order in which the rank waited for them.

#include <filesystem>
#include <fstream>
#include <memory>

#include "harness/scenario/scenario.h"
#include "trainer/distributed/communicator.h"

namespace misstep::worker {

class TapeRecorder : public Communicator {
 public:
  TapeRecorder(const std::filesystem::path& path, const Scenario& scenario, int rank);

  Communicator& record(Communicator& peers) {
    peers_ = &peers;
    return *this;
  }

  [[nodiscard]] int rank() const override { return peers_->rank(); }
  [[nodiscard]] int size() const override { return peers_->size(); }
  Pending all_reduce(const at::Tensor& tensor, const std::string& purpose) override;
  Pending broadcast(const at::Tensor& tensor, const std::string& purpose) override;

 private:
  Pending then_record(Pending wait, const at::Tensor& tensor);
  void write(std::string_view bytes);

  std::filesystem::path path_;
  std::ofstream file_;
  Communicator* peers_ = nullptr;
};

/// Runs a tape's rank in this process, prints what it does, and returns an exit code.
/// With `trap`, it raises SIGTRAP at the first non-finite value, where a debugger stops.
int play_tape(const std::filesystem::path& path, bool trap);

}  // namespace misstep::worker
