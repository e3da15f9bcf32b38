#include "harness/probe/link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <torch/version.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <system_error>

#include "harness/history/codec.h"
#include "harness/support/descriptor.h"
#include "trainer/random.h"

namespace misstep::probe {
namespace {

/// Memory that a run's ranks share, where the first to reach a collective posts what it is.
///
/// Gloo aborts the process on collectives of different sizes, and returns garbage for different types. So only ranks
/// that agree with the first may enter.
class Board {
 public:
  explicit Board(const std::filesystem::path& path) {
    const Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path.string());
    void* memory = ftruncate(file.number(), kBytes) == 0
                       ? mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0)
                       : MAP_FAILED;
    if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), path.string());
    slots_ = static_cast<std::uint64_t*>(memory);
  }
  ~Board() { munmap(slots_, kBytes); }
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;

  bool agrees(std::uint32_t hash) {
    // A post holds the number of its collective above the hash.
    constexpr int kHashBits = 32;
    const std::uint64_t mine = ++sequence_ << kHashBits | hash;
    const std::atomic_ref slot(slots_[sequence_ % kSlots]);
    std::uint64_t posted = slot.load();
    while (posted >> kHashBits < sequence_) {
      if (slot.compare_exchange_weak(posted, mine)) return true;
    }
    // A later number means that a peer is a whole ring ahead, and this collective's post is gone.
    return posted == mine || posted >> kHashBits > sequence_;
  }

 private:
  static constexpr std::size_t kSlots = 4096;
  static constexpr std::size_t kBytes = kSlots * sizeof(std::uint64_t);
  std::uint64_t* slots_ = nullptr;
  std::uint64_t sequence_ = 0;
};

class EngineLink : public Link {
 public:
  EngineLink(const history::RunFolder& folder, const std::filesystem::path& socket, int rank)
      : rank_(rank), socket_(connect_to(socket)), board_(folder.board()) {}

  void record(const history::Event& event) override { send(history::encode(rank_, event)); }

  void announce(const history::Collective& collective) override {
    record(collective);
    history::Collective from_any_line = collective;
    from_any_line.source.reset();
    if (!board_.agrees(static_cast<std::uint32_t>(hash_bytes(history::encode(0, from_any_line))))) halt();
  }

  [[noreturn]] void halt() override {
    // The engine sends nothing, so this returns only if the engine has gone.
    LineReader reader;
    while (reader.read(socket_, [](std::string_view /*line*/) {})) {
    }
    _exit(1);
  }

 protected:
  void send(std::string_view line) const {
    if (!socket_.send(line)) _exit(1);
  }

 private:
  int rank_;
  Descriptor socket_;
  Board board_;
};

class ProgramLink : public EngineLink {
 public:
  ProgramLink(const history::RunFolder& folder, int rank, int ranks)
      : EngineLink(folder, folder.path / "events.socket", rank) {
    send(R"({"rank":)" + std::to_string(rank) + R"(,"type":"hello","ranks":)" + std::to_string(ranks) +
         R"(,"torch":")" TORCH_VERSION "\"}\n");
  }

  void record(const history::Event& event) override {
    if (!ended_) EngineLink::record(event);
    ended_ = ended_ || std::holds_alternative<history::End>(event);
  }

  void die() override { std::raise(SIGKILL); }

 private:
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<Link> link_to_engine(const history::RunFolder& folder, int rank) {
  return std::make_unique<EngineLink>(folder, folder.socket(rank), rank);
}

std::unique_ptr<Link> link_from_program(const history::RunFolder& folder, int rank, int ranks) {
  return std::make_unique<ProgramLink>(folder, rank, ranks);
}

}  // namespace misstep::probe
