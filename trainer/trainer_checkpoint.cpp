// Saving a run, and resuming it.

#include <stdexcept>

#include "trainer/storage/atomic_file.h"
#include "trainer/trainer.h"

namespace misstep {

Checkpoint Trainer::checkpoint() {
  Checkpoint state = describe_state(model_, flat_, guard_.last_read().state, progress_);
  state.record = record_;
  if (rank_states_) state.peers = rank_states_->peers();
  return state;
}

void Trainer::save_checkpoint() {
  observer_.on_host_sync();
  const Checkpoint state = checkpoint();
  if (const auto nonfinite = first_nonfinite(state)) return observer_.on_checkpoint_refused(*nonfinite);
  observer_.on_checkpoint_saved(
      write_checkpoint(options_.checkpoint_folder, state, policy_.checkpoint->keep, report_progress()));
}

void Trainer::save_best() {
  observer_.on_host_sync();
  const Checkpoint state = checkpoint();
  if (const auto nonfinite = first_nonfinite(state)) return observer_.on_checkpoint_refused(*nonfinite);
  const std::filesystem::path path = best_checkpoint_path(options_.checkpoint_folder);
  std::filesystem::create_directories(options_.checkpoint_folder);
  write_safetensors(path, to_tensor_file(state), report_progress());
  observer_.on_checkpoint_saved(path);
}

WriteProgress Trainer::report_progress() const {
  return [this](std::size_t written, std::size_t total) { observer_.on_checkpoint_progress(written, total); };
}

void Trainer::restore_counters(const kernels::GuardState& guard, const Progress& progress) {
  progress_ = progress;
  guard_.restore(guard);
}

void Trainer::resume(const std::filesystem::path& checkpoint_path) {
  Checkpoint state = describe_state(model_, flat_, {}, {});
  read_checkpoint(checkpoint_path, state, rank());
  record_ = state.record;
  restore_counters(state.guard, state.progress);
}

std::optional<std::filesystem::path> Trainer::resume_latest() {
  if (rank() == 0) AtomicFile::remove_leftovers(options_.checkpoint_folder);
  for (auto paths = list_checkpoints(options_.checkpoint_folder); !paths.empty(); paths.pop_back()) {
    try {
      resume(paths.back());
      return paths.back();
    } catch (const std::runtime_error& error) {
      // Starting afresh would write over the evidence, and hide that a run was lost.
      if (paths.size() == 1) throw;
      observer_.on_checkpoint_unusable(error.what());
    }
  }
  return std::nullopt;
}

}  // namespace misstep
