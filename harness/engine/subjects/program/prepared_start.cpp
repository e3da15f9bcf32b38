#include "harness/engine/subjects/program/prepared_start.h"

#include <poll.h>

#include "harness/engine/interrupt.h"
#include "harness/engine/subjects/program/environment.h"
#include "harness/support/stopwatch.h"

namespace misstep::engine::program {
namespace {

namespace fs = std::filesystem;

constexpr int kPollMilliseconds = 20;

/// With its times, by which a script may sort its checkpoints.
void copy_tree(const fs::path& from, const fs::path& to) {
  fs::create_directory(to);
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path copy = to / entry.path().filename();
    if (entry.is_symlink()) {
      fs::copy_symlink(entry, copy);
    } else if (entry.is_directory()) {
      copy_tree(entry, copy);
    } else if (entry.is_regular_file()) {
      fs::copy_file(entry, copy);
      fs::last_write_time(copy, entry.last_write_time());
    }
  }
  fs::last_write_time(to, fs::last_write_time(from));
}

}  // namespace

PreparedStart::PreparedStart(Launcher& launcher, const Scenario& scenario, const Plan& plan) {
  write_plan(folder(), scenario, plan);
  processes_ = launcher.start(folder(), plan);
  Process& process = *processes_.front();
  const auto has_declined = [&] { return process.wait_status() || fs::exists(folder() / "declined"); };
  for (const Stopwatch watch; !is_waiting() && !has_declined() && watch.seconds() < scenario.timeout;) {
    if (interrupted()) throw Interrupted{};
    require_room();
    pollfd exit{process.descriptor(), POLLIN, 0};
    if (poll(&exit, 1, kPollMilliseconds) > 0) process.read();
  }
}

void copy_prepared_files(const fs::path& prepared, const fs::path& folder) {
  if (fs::exists(prepared / "shadow")) copy_tree(prepared / "shadow", folder / "shadow");
}

}  // namespace misstep::engine::program
