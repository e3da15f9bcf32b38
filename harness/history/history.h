#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <istream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/history/codec.h"
#include "harness/support/input_error.h"

namespace misstep::history {

/// One rank's events, in order. It reads as it goes, so a history of any length takes little memory.
class Stream {
 public:
  /// A run of one rank's lines.
  struct Stretch {
    std::streamoff offset = 0;
    int first_line = 0;
    int lines = 0;
    int launch = 0;
  };

  Stream(std::unique_ptr<std::istream> input, const std::string& source, std::vector<Stretch> stretches);

  /// Throws InputError at a line that cannot be decoded.
  std::optional<Event> next();
  /// Like `next`, but passes quickly over all that is neither a collective nor the end.
  std::optional<Event> next_collective_or_end();
  /// Like `next`, but passes quickly over events of other types.
  std::optional<Event> next_of(std::size_t type);
  /// The next line as it is written, without its newline. It lasts until the next call.
  std::optional<std::string_view> next_line();
  /// Of the last event.
  [[nodiscard]] const Place& place() const { return place_; }

 private:
  bool read_line();
  [[nodiscard]] std::optional<Event> decode_line() const;

  std::unique_ptr<std::istream> input_;
  std::vector<Stretch> stretches_;
  std::size_t next_stretch_ = 0;
  int lines_left_ = 0;
  Place place_;
  std::string line_;
};

/// The first events of one type, up to a number that bounds the memory.
template <typename Type>
std::vector<Type> first_of(Stream stream, std::size_t most) {
  std::vector<Type> found;
  const std::size_t type = Event(Type{}).index();
  while (found.size() < most) {
    std::optional<Event> event = stream.next_of(type);
    if (!event) break;
    found.push_back(std::get<Type>(std::move(*event)));
  }
  return found;
}

/// A history: a header line, then the ranks' events in any interleaving, and then the further runs, each after a line
/// that gives its role. All but `run` and `write` are about the first.
class History {
 public:
  /// Both throw InputError.
  static History from_file(const std::filesystem::path& path);
  static History from_text(std::string text);

  [[nodiscard]] const Header& header() const { return header_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  /// One more than the highest rank that has an event.
  [[nodiscard]] int ranks() const { return static_cast<int>(stretches_.size()); }
  /// All of the rank's events, through every launch.
  [[nodiscard]] Stream stream(int rank) const;

  /// The run, cut at its restarts. Each part is the history of one set of processes.
  [[nodiscard]] std::vector<History> launches() const;
  /// The same run without its restarts, if that was recorded.
  [[nodiscard]] std::optional<History> reference() const;

  /// Null if the history has none in this role.
  [[nodiscard]] const History* run(Role role) const;
  /// Adds the first run of `other`, in place of any that had the role.
  void add_run(Role role, History other);
  void set_header(Header header) { header_ = std::move(header); }
  /// Hands over the text of every run, piece by piece.
  void write(const std::function<void(std::string_view)>& sink) const;

 private:
  using Opener = std::function<std::unique_ptr<std::istream>()>;
  History(std::string source, Opener open);
  History(const History& first, const RunHeader& header);
  void index(std::string_view line, int rank, std::streamoff offset, int number, std::vector<int>& launch_of_rank,
             bool follows_own);
  [[nodiscard]] History only(int launch) const;
  void write_events(const std::function<void(std::string_view)>& sink) const;

  std::string source_;
  Opener open_;
  Header header_;
  std::vector<std::vector<Stream::Stretch>> stretches_;
  std::vector<Launch> launches_{Launch{}};
  std::map<Role, std::shared_ptr<const History>> runs_;
};

}  // namespace misstep::history
