#include "harness/probe/whole_run/saved_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <utility>

namespace misstep::probe {
namespace {

/// So that the loop has descriptors left. Older files are taken to stay.
constexpr std::size_t kMostFilesFollowed = 32;

struct stat status_of(const Descriptor& file) {
  struct stat status{};
  fstat(file.number(), &status);
  return status;
}

}  // namespace

std::int64_t SavedFiles::count_good() const {
  return std::ranges::count_if(
      files_, [](const File& file) { return file.is_good && status_of(file.descriptor).st_nlink > 0; });
}

void SavedFiles::written(const std::filesystem::path& path, history::Checkpoint save) {
  File file{Descriptor(open(path.c_str(), O_PATH | O_CLOEXEC), path.string()), save.nonfinite == 0};
  const struct stat own = status_of(file.descriptor);
  const auto same = std::ranges::find_if(files_, [&](const File& other) {
    const struct stat status = status_of(other.descriptor);
    return status.st_dev == own.st_dev && status.st_ino == own.st_ino;
  });
  history::WeightsSaved& weights = *save.weights;
  weights.earlier = good_before_;
  weights.in_place = same != files_.end() && same->is_good;
  weights.intact =
      std::exchange(whole_while_writing_, std::nullopt).value_or(count_good()) - (weights.in_place ? 1 : 0);
  if (same != files_.end()) files_.erase(same);
  files_.push_back(std::move(file));
  waiting_ = std::move(save);
}

std::optional<history::Checkpoint> SavedFiles::tidied() {
  if (!waiting_) return std::nullopt;
  history::WeightsSaved& weights = *waiting_->weights;
  weights.left = count_good();
  weights.displaces = weights.left - (files_.back().is_good ? 1 : 0) < weights.earlier;
  std::erase_if(files_, [](const File& file) { return status_of(file.descriptor).st_nlink == 0; });
  if (files_.size() > kMostFilesFollowed) {
    files_.pop_front();
  } else {
    waiting_->kept = std::ssize(files_);
  }
  good_before_ = count_good();
  return std::exchange(waiting_, std::nullopt);
}

}  // namespace misstep::probe
