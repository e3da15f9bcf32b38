#include "harness/worker/tape.h"

#include <ATen/ops/from_blob.h>

#include <cerrno>
#include <csignal>
#include <iostream>
#include <system_error>
#include <utility>
#include <vector>

#include "harness/scenario/scenario_json.h"
#include "harness/support/overloaded.h"
#include "harness/support/temporary_folder.h"
#include "harness/worker/exit_codes.h"
#include "harness/worker/rank.h"
#include "trainer/distributed/rank_states.h"

namespace misstep::worker {
namespace {

constexpr std::string_view kMagic = "misstep-tape";
constexpr int kFormat = 1;

class TapePlayer : public Communicator {
 public:
  TapePlayer(std::istream& tape, int rank, int size) : tape_(tape), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  Pending broadcast(const at::Tensor& tensor, const std::string& purpose) override {
    return all_reduce(tensor, purpose);
  }
  Pending all_reduce(const at::Tensor& tensor, const std::string& purpose) override {
    if (purpose.starts_with(RankStates::kPurpose)) return [] {};
    return [this, tensor, purpose] {
      std::vector<char> bytes(tensor.nbytes());
      if (!tape_.read(bytes.data(), std::ssize(bytes))) {
        throw std::system_error(std::make_error_code(std::errc::no_message_available),
                                "the tape ends where the rank waits for \"" + purpose + "\"");
      }
      tensor.copy_(at::from_blob(bytes.data(), tensor.sizes(), tensor.scalar_type()));
    };
  }

 private:
  std::istream& tape_;
  int rank_;
  int size_;
};

class Narrator : public probe::Link {
 public:
  explicit Narrator(bool trap) : trap_(trap) {}

  void record(const history::Event& event) override {
    std::visit(
        Overloaded{
            [&](const history::Batch& batch) { batch_ = batch.batch; },
            [&](const history::FaultFired& fault) { say(fault.batch) << name_of(fault.kind) << " injected\n"; },
            [&](const history::Loss& loss) { say(batch_) << "loss " << loss.value << "\n"; },
            [&](const history::WindowEnd& end) { say(batch_) << "weights " << end.state.weights.digest << "\n"; },
            [&](const history::NonFinite& first) {
              say(first.batch) << "non-finite in " << first.module.value_or("a gradient") << " ("
                               << name_of(first.phase) << ")" << (first.op ? ": " + *first.op : "") << "\n"
                               << std::flush;
              if (std::exchange(trap_, false)) std::raise(SIGTRAP);
            },
            [&](const history::End& end) {
              std::cout << name_of(end.ending) << (end.reason.empty() ? "" : ": ") << end.reason << "\n";
              reached_end = end.ending != history::Ending::error;
            },
            [](const auto& /*other*/) {},
        },
        event);
  }

  [[noreturn]] void halt() override {
    std::cout << "killed\n" << std::flush;
    std::raise(SIGKILL);
    std::abort();
  }

  bool reached_end = false;

 private:
  static std::ostream& say(std::int64_t batch) { return std::cout << "batch " << batch << ": "; }

  bool trap_;
  std::int64_t batch_ = 0;
};

}  // namespace

TapeRecorder::TapeRecorder(const std::filesystem::path& path, const Scenario& scenario, int rank)
    : path_(path), file_(path, std::ios::binary) {
  write(std::string(kMagic) + " " + std::to_string(kFormat) + " " + std::to_string(rank) + "\n" + to_json(scenario) +
        "\n");
}

Communicator::Pending TapeRecorder::all_reduce(const at::Tensor& tensor, const std::string& purpose) {
  // The peers' part of a checkpoint changes nothing in this rank, so a tape does without it.
  if (purpose.starts_with(RankStates::kPurpose)) return peers_->all_reduce(tensor, purpose);
  return then_record(peers_->all_reduce(tensor, purpose), tensor);
}

Communicator::Pending TapeRecorder::broadcast(const at::Tensor& tensor, const std::string& purpose) {
  return then_record(peers_->broadcast(tensor, purpose), tensor);
}

Communicator::Pending TapeRecorder::then_record(Pending wait, const at::Tensor& tensor) {
  return [this, wait = std::move(wait), tensor] {
    wait();
    const at::Tensor host = tensor.cpu();
    write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
  };
}

void TapeRecorder::write(std::string_view bytes) {
  // The rank may be killed at any moment.
  if (!(file_ << bytes << std::flush)) throw std::system_error(errno, std::generic_category(), path_.string());
}

int play_tape(const std::filesystem::path& path, bool trap) {
  std::ifstream tape(path, std::ios::binary);
  if (!tape) throw InputError({path.string()}, "cannot read it: " + std::generic_category().message(errno));
  std::string magic;
  std::string json;
  int format = 0;
  int rank = -1;
  std::getline(tape >> magic >> format >> rank >> std::ws, json);
  if (magic != kMagic || format != kFormat) {
    throw InputError({path.string(), 1}, "this is not a tape of format 1",
                     "`misstep run --history DIR --tape` records them");
  }
  const Scenario scenario = read_scenario(parse_document(json, path.string(), /*has_lines=*/false));
  if (rank < 0 || rank >= scenario.trainer.ranks) throw InputError({path.string(), 1}, "the scenario has no such rank");

  Narrator narrator(trap);
  TapePlayer player(tape, rank, scenario.trainer.ranks);
  const TemporaryFolder checkpoints;
  run_rank(
      {scenario, rank, narrator, checkpoints.path(), [&](at::Device /*device*/) -> Communicator& { return player; }});
  return narrator.reached_end ? 0 : kExitInconclusive;
}

}  // namespace misstep::worker
