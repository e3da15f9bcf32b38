// Defects that need more than one rank to show.

#include <ATen/ops/zeros.h>

#include "harness/worker/defects/defects.h"
#include "trainer/random.h"

namespace misstep::defects {
namespace {

struct LossScalesDiverge : Trainer {
  using Trainer::Trainer;
  kernels::GuardRules rules() override {
    kernels::GuardRules rules = Trainer::rules();
    rules.vote = false;
    return rules;
  }
};

struct RanksShareData : Trainer {
  using Trainer::Trainer;
  std::vector<std::int64_t> choose_samples(std::int64_t batch) override {
    return sampler_.deal(options_.seed, timetable_.epoch_of(batch), batch % timetable_.batches_per_epoch(), /*rank=*/0);
  }
};

struct RanksShareNoiseSeed : Trainer {
  using Trainer::Trainer;
  std::uint64_t dropout_seed(std::int64_t batch) override {
    return Random(options_.seed, Stream::dropout, batch).next();
  }
};

/// Sends its gradient only if `joins` says so.
struct LeavesTheExchange : Trainer {
  using Trainer::Trainer;
  virtual bool joins() = 0;
  void exchange_gradients() override {
    if (joins()) return Trainer::exchange_gradients();
    buckets_.wait();
    tally_.dropped = 1;
  }
};

struct OneRankSkipsBackward : LeavesTheExchange {
  using LeavesTheExchange::LeavesTheExchange;
  void drop_loss(const at::Tensor& loss, const Piece& piece) override {
    skipped = true;
    Trainer::drop_loss(loss, piece);
  }
  bool joins() override { return !std::exchange(skipped, false) || options_.communicator == nullptr; }
  bool skipped = false;
};

struct OneRankOom : LeavesTheExchange {
  using LeavesTheExchange::LeavesTheExchange;
  void undo_failed_pass() override {
    failed = true;
    Trainer::undo_failed_pass();
  }
  bool joins() override { return !std::exchange(failed, false) || options_.communicator == nullptr; }
  bool failed = false;
};

struct UnevenInputs : LeavesTheExchange {
  using LeavesTheExchange::LeavesTheExchange;
  bool joins() override {
    return tally_.batches_begun == static_cast<double>(progress_.batch - window_.first) ||
           options_.communicator == nullptr;
  }
};

struct MismatchedMetricCollectives : Trainer {
  using Trainer::Trainer;
  at::Tensor forward(const Piece& piece) override {
    has_bad_batch = has_bad_batch || piece.data.units() == 0;
    return Trainer::forward(piece);
  }
  void vote() override {
    const bool logs = std::exchange(has_bad_batch, false) || guard_.read().state.bad_losses > 0;
    if (logs && options_.communicator != nullptr) options_.communicator->all_reduce(metric, "metric bad_batches")();
    Trainer::vote();
  }
  bool has_bad_batch = false;
  at::Tensor metric = at::zeros({1}, flat_.weights.options());
};

}  // namespace

std::vector<Defect> rank_defects() {
  return {{"loss-scales-diverge", plant<LossScalesDiverge>},
          {"ranks-share-data", plant<RanksShareData>},
          {"ranks-share-noise-seed", plant<RanksShareNoiseSeed>},
          {"one-rank-skips-backward", plant<OneRankSkipsBackward>},
          {"one-rank-oom", plant<OneRankOom>},
          {"uneven-inputs", plant<UnevenInputs>},
          {"mismatched-metric-collectives", plant<MismatchedMetricCollectives>}};
}

}  // namespace misstep::defects
