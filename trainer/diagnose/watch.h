#pragma once

#include <cstdint>
#include <filesystem>

#include "trainer/diagnose/capsule.h"
#include "trainer/observer.h"
#include "trainer/state/buffer_snapshot.h"
#include "trainer/state/update_guard.h"

namespace misstep {

/// Keeps the open window's batches, and saves a capsule of the first window that turns non-finite for a reason other
/// than a routine back-off. It changes nothing in the run: whatever goes wrong here is a warning, and ends the watch.
class Watch {
 public:
  /// It is off if `folder` is empty and MISSTEP_WATCH is not set.
  Watch(std::filesystem::path folder, const Policy& policy, const Model& model, int rank, Observer& observer);

  [[nodiscard]] bool on() const { return !folder_.empty(); }

  /// `factor` is what the loss is multiplied by, the scale aside.
  void begin_pass(const Batch& data, std::int64_t batch, std::int64_t first_sample, std::uint64_t seed, double factor);
  /// `loss` is kept on its device, and read only for a capsule.
  void note_loss(const at::Tensor& loss);
  /// The pass ran out of memory, and counts for nothing.
  void forget_pass();
  /// Before the update, while the weights are still those that the window ran on.
  void inspect(std::int64_t window, const UpdateGuard::Status& status, bool measured, const BufferSnapshot& buffers);
  void end_window(const WindowResult& result);

 private:
  [[nodiscard]] bool is_routine_overflow(double scale) const;
  void save(const BufferSnapshot& buffers);
  void give_up(const std::exception& error);
  void turn_off();

  std::filesystem::path folder_;
  const Policy& policy_;
  const Model& model_;
  Observer& observer_;
  Capsule capsule_;
  std::vector<at::Tensor> losses_;  ///< Of each pass.
};

/// The file of another rank's capsule of the same window.
std::filesystem::path capsule_of_rank(const std::filesystem::path& capsule, int rank);

}  // namespace misstep
