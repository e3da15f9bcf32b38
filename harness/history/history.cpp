#include "harness/history/history.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>
#include <utility>

#include "harness/support/text.h"

namespace misstep::history {
namespace {

constexpr int kMostRanks = 4096;

std::optional<Launch> as_launch(std::string_view line) {
  const auto event = may_be(line, "launch") ? decode(line) : std::nullopt;
  return event && std::holds_alternative<Launch>(*event) ? std::optional(std::get<Launch>(*event)) : std::nullopt;
}

}  // namespace

Stream::Stream(std::unique_ptr<std::istream> input, const std::string& source, std::vector<Stretch> stretches)
    : input_(std::move(input)), stretches_(std::move(stretches)), place_{source} {}

bool Stream::read_line() {
  if (lines_left_ == 0) {
    if (next_stretch_ == stretches_.size()) return false;
    const Stretch& stretch = stretches_[next_stretch_++];
    input_->seekg(stretch.offset);
    lines_left_ = stretch.lines;
    place_.line = stretch.first_line - 1;
  }
  --lines_left_;
  ++place_.line;
  return static_cast<bool>(std::getline(*input_, line_));
}

std::optional<Event> Stream::decode_line() const {
  try {
    return decode(line_);
  } catch (const std::runtime_error& error) {
    throw InputError(place_, error.what());
  }
}

std::optional<Event> Stream::next() {
  while (read_line()) {
    if (auto event = decode_line()) return event;
  }
  return std::nullopt;
}

std::optional<Event> Stream::next_of(std::size_t type) {
  while (read_line()) {
    if (!may_be(line_, kEventTypes[type])) continue;
    if (auto event = decode_line(); event && event->index() == type) return event;
  }
  return std::nullopt;
}

std::optional<Event> Stream::next_collective_or_end() {
  while (read_line()) {
    if (!may_be(line_, "collective") && !may_be(line_, "end")) continue;
    auto event = decode_line();
    if (event && (std::holds_alternative<Collective>(*event) || std::holds_alternative<End>(*event))) return event;
  }
  return std::nullopt;
}

std::optional<std::string_view> Stream::next_line() {
  return read_line() ? std::optional<std::string_view>(line_) : std::nullopt;
}

History History::from_file(const std::filesystem::path& path) {
  return {path.string(), [path] {
            auto file = std::make_unique<std::ifstream>(path, std::ios::binary);
            if (!*file) {
              const std::string cause = std::strerror(errno);
              throw InputError({path.string()}, "cannot read it: " + cause, suggest_path(path));
            }
            if (!std::filesystem::is_regular_file(path)) throw InputError({path.string()}, "it is not a file");
            return file;
          }};
}

History History::from_text(std::string text) {
  return {"history", [shared = std::make_shared<const std::string>(std::move(text))] {
            return std::make_unique<std::istringstream>(*shared);
          }};
}

History::History(std::string source, Opener open) : source_(std::move(source)), open_(std::move(open)) {
  const auto input = open_();
  Place place{source_, 1};
  try {
    std::string line;
    std::getline(*input, line);
    header_ = decode_header(std::string_view(line).substr(line.starts_with("\xef\xbb\xbf") ? 3 : 0));
    History* current = this;
    int previous_rank = -1;
    std::vector<int> launch_of_rank;
    for (std::streamoff offset = std::ssize(line) + 1; std::getline(*input, line); offset += std::ssize(line) + 1) {
      ++place.line;
      const std::optional<RunHeader> further = decode_run_header(line);
      const int rank = further || trim(line).empty() ? -1 : decode_rank(line);
      const bool same_rank = std::exchange(previous_rank, rank) == rank;
      if (rank >= 0) current->index(line, rank, offset, place.line, launch_of_rank, same_rank);
      if (!further) continue;
      const auto added = std::make_shared<History>(History(*this, *further));
      if (!runs_.emplace(further->role, added).second) throw std::runtime_error("an earlier run has this role already");
      current = added.get();
      launch_of_rank.clear();
    }
  } catch (const std::runtime_error& error) {
    throw InputError(place, error.what());
  }
}

History::History(const History& first, const RunHeader& header)
    : source_(first.source_), open_(first.open_), header_{first.header_.torch, header.scenario} {}

void History::index(std::string_view line, int rank, std::streamoff offset, int number,
                    std::vector<int>& launch_of_rank, bool follows_own) {
  if (rank >= kMostRanks) throw std::runtime_error("the rank is too high");
  if (rank >= ranks()) stretches_.resize(rank + 1);
  launch_of_rank.resize(ranks());
  int& current = launch_of_rank[rank];
  const std::optional<Launch> launch = as_launch(line);
  if (launch) {
    if (launches_[current].reference) throw std::runtime_error("no launch may follow the reference run");
    if (++current == std::ssize(launches_)) launches_.push_back(*launch);
    if (launches_[current].reference != launch->reference) throw std::runtime_error("the ranks' launches differ");
  }
  if (launch || !follows_own) stretches_[rank].push_back({offset, number, 0, current});
  ++stretches_[rank].back().lines;
}

const History* History::run(Role role) const {
  const auto found = runs_.find(role);
  return found != runs_.end() ? found->second.get() : nullptr;
}

void History::add_run(Role role, History other) {
  other.runs_.clear();
  runs_[role] = std::make_shared<History>(std::move(other));
}

void History::write(const std::function<void(std::string_view)>& sink) const {
  sink(encode(header_));
  write_events(sink);
  for (const auto& [role, other] : runs_) {
    sink(encode(RunHeader{role, other->header_.scenario}));
    other->write_events(sink);
  }
}

void History::write_events(const std::function<void(std::string_view)>& sink) const {
  for (int launch = 0; launch < std::ssize(launches_); ++launch) {
    const History part = only(launch);
    for (int rank = 0; rank < ranks(); ++rank) {
      Stream lines = part.stream(rank);
      while (const auto line = lines.next_line()) sink(std::string(*line) + '\n');
    }
  }
}

Stream History::stream(int rank) const { return {open_(), source_, stretches_.at(rank)}; }

History History::only(int launch) const {
  History part = *this;
  part.launches_ = {Launch{}};
  for (std::vector<Stream::Stretch>& stretches : part.stretches_) {
    std::erase_if(stretches, [&](const Stream::Stretch& stretch) { return stretch.launch != launch; });
    for (Stream::Stretch& stretch : stretches) stretch.launch = 0;
  }
  return part;
}

std::vector<History> History::launches() const {
  std::vector<History> parts;
  for (int launch = 0; launch < std::ssize(launches_); ++launch) {
    if (!launches_[launch].reference) parts.push_back(only(launch));
  }
  return parts;
}

std::optional<History> History::reference() const {
  if (!launches_.back().reference) return std::nullopt;
  return only(static_cast<int>(launches_.size()) - 1);
}

}  // namespace misstep::history
