// Defects that only a restart shows.

#include <cerrno>
#include <fstream>
#include <system_error>

#include "harness/worker/defects/defects.h"

namespace misstep::defects {
namespace {

struct ScalerNotRestored : Trainer {
  using Trainer::Trainer;
  void restore_counters(const kernels::GuardState& saved, const Progress& progress) override {
    kernels::GuardState fresh = guard_.last_read().state;
    fresh.patience = saved.patience;
    Trainer::restore_counters(fresh, progress);
  }
};

struct PatienceNotRestored : Trainer {
  using Trainer::Trainer;
  void restore_counters(const kernels::GuardState& saved, const Progress& progress) override {
    Trainer::restore_counters(saved, progress);
    guard_.patience().zero_();
  }
};

/// Something in the loop counts from the start of the process, and not of the run.
struct CountsFromLaunch : Trainer {
  using Trainer::Trainer;
  void restore_counters(const kernels::GuardState& saved, const Progress& progress) override {
    Trainer::restore_counters(saved, launch = progress);
  }
  Progress launch;
};

struct RngNotRestored : CountsFromLaunch {
  using CountsFromLaunch::CountsFromLaunch;
  std::uint64_t dropout_seed(std::int64_t batch) override { return Trainer::dropout_seed(batch - launch.batch); }
};

struct OptionsNotRestored : CountsFromLaunch {
  using CountsFromLaunch::CountsFromLaunch;
  [[nodiscard]] std::int64_t schedule_position() const override {
    const bool by_epoch = policy_.schedule.every == SchedulePolicy::Every::epoch;
    return Trainer::schedule_position() - (by_epoch ? timetable_.epoch_of(launch.batch) : launch.schedule_step);
  }
};

struct DataPositionNotRestored : CountsFromLaunch {
  using CountsFromLaunch::CountsFromLaunch;
  std::vector<std::int64_t> choose_samples(std::int64_t batch) override {
    const bool same_epoch = timetable_.epoch_of(batch) == timetable_.epoch_of(launch.batch);
    return Trainer::choose_samples(same_epoch ? batch - launch.batch % timetable_.batches_per_epoch() : batch);
  }
};

/// As `torch.save(state, "last.pt")` does.
struct CheckpointOverwrittenInPlace : Trainer {
  using Trainer::Trainer;
  void save_checkpoint() override {
    const Checkpoint state = checkpoint();
    if (const auto nonfinite = first_nonfinite(state)) return observer_.on_checkpoint_refused(*nonfinite);
    const std::filesystem::path path = checkpoint_path(options_.checkpoint_folder, progress_.window);
    std::filesystem::create_directories(options_.checkpoint_folder);
    if (const auto last = latest_checkpoint(options_.checkpoint_folder)) std::filesystem::rename(*last, path);
    std::ofstream file(path, std::ios::binary);
    const auto write = [&](std::string_view bytes) {
      if (!(file << bytes << std::flush)) throw std::system_error(errno, std::generic_category(), path.string());
    };
    encode_safetensors(to_tensor_file(state), write, report_progress());
    observer_.on_checkpoint_saved(path);
  }
};

/// As a handler does that saves where the signal finds the loop.
struct SavesInsideWindow : Trainer {
  using Trainer::Trainer;
  void end_batch(bool all_losses_finite) override {
    Trainer::end_batch(all_losses_finite);
    const bool is_asked = options_.stop_request != nullptr && *options_.stop_request;
    if (!is_asked || has_saved || rank() > 0 || progress_.batch + 1 == window_.end) return;
    ++progress_.batch;
    Trainer::save_checkpoint();
    --progress_.batch;
    has_saved = true;
  }
  void save_checkpoint() override {
    if (!has_saved) Trainer::save_checkpoint();
  }
  bool has_saved = false;
};

}  // namespace

std::vector<Defect> resuming_defects() {
  return {{"scaler-not-restored", plant<ScalerNotRestored>},
          {"rng-not-restored", plant<RngNotRestored>},
          {"patience-not-restored", plant<PatienceNotRestored>},
          {"libtorch-options-not-restored", plant<OptionsNotRestored>},
          {"data-position-not-restored", plant<DataPositionNotRestored>},
          {"checkpoint-overwritten-in-place", plant<CheckpointOverwrittenInPlace>},
          {"saves-inside-window-on-sigterm", plant<SavesInsideWindow>}};
}

}  // namespace misstep::defects
