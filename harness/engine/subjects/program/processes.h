#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "harness/engine/process.h"
#include "harness/engine/supervisor.h"

namespace misstep::engine::program {

/// The processes of one run of a program: one for each rank, or one launcher that starts them all.
class Processes : public RankProcesses {
 public:
  explicit Processes(std::vector<std::unique_ptr<Process>> processes) : processes_(std::move(processes)) {}

  [[nodiscard]] std::vector<int> descriptors() const override;
  void read(std::size_t index) override { processes_[index]->read(); }
  [[nodiscard]] bool all_exited() const override;
  [[nodiscard]] std::optional<history::End> end_of(int rank, Contact contact, const RankRecord& record) const override;

  [[nodiscard]] int size() const { return static_cast<int>(processes_.size()); }
  [[nodiscard]] const std::optional<int>& wait_status(int index) const { return processes_[index]->wait_status(); }
  /// Starts to kill them all. The destructor waits for that.
  void hang_up() const;

 private:
  std::vector<std::unique_ptr<Process>> processes_;
};

}  // namespace misstep::engine::program
