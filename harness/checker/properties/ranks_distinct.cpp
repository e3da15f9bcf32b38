#include <fmt/format.h>

#include <map>
#include <utility>

#include "harness/checker/property.h"

namespace misstep::checker {
namespace {

class RanksDistinct : public Check {
 public:
  using Check::Check;

  void on_window(const Evidence& evidence) override {
    std::map<std::int64_t, std::vector<std::pair<int, const BatchRecord*>>> by_number;
    for (const RankWindow& rank : evidence.window.ranks) {
      for (const BatchRecord& batch : rank.batches) {
        auto& earlier = by_number[batch.number()];
        for (const auto& [other_rank, other] : earlier) {
          compare({other_rank, rank.rank}, *other, batch, evidence.window.at(rank, batch));
        }
        earlier.emplace_back(rank.rank, &batch);
      }
    }
  }

  void on_end() override {
    report(data_, "data", "trained on the same data in every batch");
    report(noise_, "noise", "drew the same random numbers in every batch");
  }

 private:
  using Pair = std::pair<int, int>;
  /// Real data has duplicates, so one equal batch proves nothing. A pair must be equal throughout.
  struct Likeness {
    Location first;
    bool always = true;
  };

  void compare(const Pair& pair, const BatchRecord& a, const BatchRecord& b, const Location& where) {
    exercised();
    data_.try_emplace(pair, Likeness{where}).first->second.always &= a.batch.data == b.batch.data;
    const auto noise = [](const BatchRecord& batch) {
      return !batch.passes.empty() && batch.passes[0].loss ? batch.passes[0].loss->noise : std::nullopt;
    };
    if (noise(a) && noise(b)) noise_.try_emplace(pair, Likeness{where}).first->second.always &= noise(a) == noise(b);
  }

  void report(const std::map<Pair, Likeness>& pairs, std::string_view cause, std::string_view what) {
    for (const auto& [pair, likeness] : pairs) {
      if (likeness.always)
        violated(cause, likeness.first, fmt::format("ranks {} and {} {}", pair.first, pair.second, what));
    }
  }

  std::map<Pair, Likeness> data_;
  std::map<Pair, Likeness> noise_;
};

}  // namespace

Property ranks_distinct() {
  return {"ranks-distinct",
          "safety",
          "Ranks train on different data.",
          "Two ranks violate it if all their batches have equal digests, or if all their forward passes that drew "
          "random numbers began from equal generators. Exercised on two or more ranks.",
          "shard the data by rank, and add the rank to the seed of any noise",
          make_check<RanksDistinct>};
}

}  // namespace misstep::checker
