#include <fmt/format.h>

#include <map>
#include <utility>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

constexpr Cause kSameData{"data", "shard the data by rank, for example with a DistributedSampler"};
constexpr Cause kSameNoise{
    .name = "noise", .fix = "add the rank to the seed once the model is built", .gravity = Gravity::choice, .since = 2};

class RanksDistinct : public Check {
 public:
  using Check::Check;

 private:
  using Pair = std::pair<int, int>;
  /// Real data has duplicates, so one equal batch proves nothing. A pair must be equal throughout.
  struct Likeness {
    Location first;
    std::string source;
    std::string first_data;
    bool always = true;
    bool varies = false;
    bool same_losses = true;
  };

  void on_window(const Evidence& evidence) override {
    std::map<std::int64_t, std::vector<std::pair<int, const BatchRecord*>>> by_number;
    for (const RankWindow& rank : evidence.window.ranks) {
      for (const BatchRecord& batch : rank.batches) {
        if (!run_.is_main || !run_.survey.before_faults(batch.number())) break;
        auto& earlier = by_number[batch.number()];
        for (const auto& [other_rank, other] : earlier) {
          if (run_.survey.may_share_data(rank.rank, other_rank)) continue;
          compare({other_rank, rank.rank}, *other, batch, evidence.window.at(rank, batch));
        }
        earlier.emplace_back(rank.rank, &batch);
      }
    }
  }

  void on_end() override {
    bool same_data = false;
    for (const auto& [pair, likeness] : data_) {
      // What a program's first module gets may be a constant, such as positions. Then the losses must tell.
      if (!likeness.always || !(run_.known.exhaustive || likeness.varies || likeness.same_losses)) continue;
      report(kSameData, pair, likeness, "trained on the same data in every batch");
      same_data = !run_.known.exhaustive;
    }
    for (const auto& [pair, likeness] : noise_) {
      if (likeness.always && !same_data)
        report(kSameNoise, pair, likeness, "drew the same random numbers in every batch");
    }
  }

  void compare(const Pair& pair, const BatchRecord& a, const BatchRecord& b, const Location& where) {
    exercised();
    const Likeness first{where, a.forward_source(), a.batch.data};
    Likeness& data = data_.try_emplace(pair, first).first->second;
    data.always &= a.batch.data == b.batch.data;
    data.varies |= a.batch.data != data.first_data;
    data.same_losses &= a.has_loss() && b.has_loss() && a.loss()->value == b.loss()->value;
    const auto noise = [](const BatchRecord& batch) {
      return !batch.passes.empty() && batch.passes[0].loss ? batch.passes[0].loss->noise : std::nullopt;
    };
    if (noise(a) && noise(b)) noise_.try_emplace(pair, first).first->second.always &= noise(a) == noise(b);
  }

  void report(const Cause& cause, const Pair& pair, const Likeness& likeness, std::string_view what) {
    found(cause, likeness.first, likeness.source, fmt::format("ranks {} and {} {}", pair.first, pair.second, what));
  }

  std::map<Pair, Likeness> data_;
  std::map<Pair, Likeness> noise_;
};

}  // namespace

Property ranks_distinct() {
  return {
      "ranks-distinct",
      "safety",
      "Ranks train on different data.",
      "Two ranks violate it if all their batches have equal digests, or if all their forward passes that drew "
      "random numbers began from equal generators. Those of one pipeline or tensor-parallel group are not compared. "
      "Exercised on two or more data-parallel ranks.",
      "shard the data by rank, and add the rank to the seed of any noise",
      {make_check<RanksDistinct>},
      "several data-parallel ranks"};
}

}  // namespace misstep::checker
