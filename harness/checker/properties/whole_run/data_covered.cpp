#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "harness/checker/property.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

using history::LoaderPass;
using Numbers = std::span<const std::int64_t>;
/// The same pass, on each rank that has it.
using Epoch = std::vector<LoaderPass>;

constexpr Cause kSameOrder{.name = "same-order",
                           .fix = "call `sampler.set_epoch(epoch)` before each epoch, and seed only once",
                           .gravity = Gravity::choice,
                           .since = 3};
constexpr Cause kSameStart{.name = "same-start",
                           .fix = "keep one iterator and draw from it, or shuffle",
                           .gravity = Gravity::choice,
                           .since = 3};
constexpr Cause kRanksOverlap{.name = "ranks-overlap",
                              .fix = "use a DistributedSampler, with the same seed on every rank",
                              .gravity = Gravity::choice,
                              .since = 3};
constexpr Cause kSamplesLeftOut{.name = "left-out",
                                .fix = "split the data once, into as many shards as there are ranks",
                                .gravity = Gravity::choice,
                                .since = 3};
constexpr Cause kSamplesRepeat{
    .name = "repeats", .fix = "have the sampler give each index once", .gravity = Gravity::choice, .since = 3};
constexpr Cause kWorkersOverlap{.name = "workers-overlap",
                                .fix = "in `__iter__`, give each worker its share by `get_worker_info()`",
                                .gravity = Gravity::choice,
                                .since = 3};
constexpr Cause kSameDraws{.name = "same-draws",
                           .fix = "seed each generator in the worker, from `torch.initial_seed()`",
                           .gravity = Gravity::choice,
                           .since = 3};

constexpr std::size_t kMostPasses = 16;
/// So many distinct samples come in the same order by chance once in 3.6 million shuffles.
constexpr std::size_t kLeastSamples = 10;
/// Draws with replacement are 63% distinct, and from so many on never nearly all.
constexpr std::size_t kLeastDraws = 48;
constexpr double kNearlyAll = 0.9;
/// Two passes that break off alike may be a trial and the real run.
constexpr std::size_t kPassesThatStall = 3;

Numbers samples_of(const LoaderPass& pass) { return pass.size ? pass.indices : pass.rows; }

std::size_t distinct_in(Numbers numbers) { return std::set(numbers.begin(), numbers.end()).size(); }

bool is_nearly_distinct(Numbers numbers) {
  return static_cast<double>(distinct_in(numbers)) > kNearlyAll * static_cast<double>(numbers.size());
}

class DataCovered : public Check {
 public:
  using Check::Check;

 private:
  void on_end() override {
    std::map<std::int64_t, std::vector<Epoch>> all;
    const history::History unbroken = run_.unbroken();
    int replicas = 0;
    for (int rank = 0; rank < unbroken.ranks(); ++rank) {
      if (run_.survey.repeats_data(rank)) continue;
      ++replicas;
      std::map<std::int64_t, std::size_t> passes;
      for (LoaderPass& pass : history::first_of<LoaderPass>(unbroken.stream(rank), kMostPasses)) {
        std::vector<Epoch>& epochs = all[pass.series];
        const std::size_t number = passes[pass.series]++;
        epochs.resize(std::max(epochs.size(), number + 1));
        epochs[number].push_back(std::move(pass));
      }
    }
    std::int64_t samples = 0;
    for (const auto& [series, epochs] : all) {
      check_order(epochs);
      check_draws(epochs);
      for (const Epoch& epoch : epochs) {
        for (const LoaderPass& pass : epoch) samples += std::ssize(samples_of(pass));
        epoch[0].size ? check_repeats(epoch[0]) : check_workers(epoch[0]);
        if (std::ssize(epoch) == replicas && !epoch[0].replacement) check_ranks(epoch);
      }
    }
    set_evidence(samples);
  }

  void tell(const Cause& cause, const LoaderPass& pass, std::string message) {
    found(cause, {.batch = pass.batch}, pass.source.value_or(""), std::move(message));
  }

  void check_order(const std::vector<Epoch>& epochs) {
    std::size_t alike = 1;
    for (std::size_t i = 1; i < epochs.size(); ++i) {
      const LoaderPass& before = epochs[i - 1][0];
      const LoaderPass& pass = epochs[i][0];
      const std::size_t shared = std::min(samples_of(before).size(), samples_of(pass).size());
      const Numbers start = samples_of(pass).first(shared);
      const bool is_same = std::ranges::equal(start, samples_of(before).first(shared));
      // A short pass may be a trial, as for the batch size.
      if (is_same && pass.shuffles && 2 * shared >= samples_of(pass).size() && distinct_in(start) >= kLeastSamples)
        return tell(kSameOrder, pass, "the loader shuffles, and two passes over it in a row had the same order");
      const std::int64_t drawn = std::ssize(pass.indices) * std::ssize(epochs[i]);
      const bool stalls =
          pass.size && !pass.complete && !pass.shortened && before.indices == pass.indices && 2 * drawn <= *pass.size;
      alike = stalls ? alike + 1 : 1;
      if (alike < kPassesThatStall) continue;
      return tell(kSameStart, pass,
                  fmt::format("the loader starts again and again, and each time gives the same {} of its {}", drawn,
                              counted(*pass.size, "sample")));
    }
  }

  void check_draws(const std::vector<Epoch>& epochs) {
    std::set<std::int64_t> seen;
    for (const Epoch& epoch : epochs) {
      const LoaderPass& pass = epoch[0];
      const std::size_t earlier = seen.size();
      seen.insert(pass.draws.begin(), pass.draws.end());
      if (seen.size() == earlier + pass.draws.size()) continue;
      return tell(kSameDraws, pass,
                  distinct_in(pass.draws) < pass.draws.size()
                      ? "the loader's workers draw the same random numbers, so the augmentation repeats"
                      : "the loader's workers draw the same random numbers in each epoch, so the augmentation repeats");
    }
  }

  /// A sampler that pads, or that oversamples, leaves none out in return.
  void check_repeats(const LoaderPass& pass) {
    const auto distinct = static_cast<std::int64_t>(distinct_in(pass.indices));
    if (!pass.complete || pass.replacement || pass.indices.size() < kLeastDraws || !is_nearly_distinct(pass.indices))
      return;
    if (run_.history.ranks() > 1 || std::abs(std::ssize(pass.indices) - *pass.size) >= pass.batch_size) return;
    if (distinct >= std::min(std::ssize(pass.indices), *pass.size)) return;
    tell(kSamplesRepeat, pass,
         fmt::format("an epoch drew {}, and only {} of the data set's {} were among them",
                     counted(std::ssize(pass.indices), "sample"), distinct, *pass.size));
  }

  void check_workers(const LoaderPass& pass) {
    if (pass.workers < 2) return;
    const std::size_t round = std::max<std::int64_t>(pass.workers * pass.batch_size, 1);
    const Numbers rows = Numbers(pass.rows).first(pass.complete ? pass.rows.size() : pass.rows.size() / round * round);
    std::map<std::int64_t, std::int64_t> times;
    for (const std::int64_t row : rows) ++times[row];
    const auto is_in_all = [&](const auto& entry) { return entry.second % pass.workers == 0; };
    if (times.size() < kLeastSamples || !std::ranges::all_of(times, is_in_all)) return;
    tell(kWorkersOverlap, pass,
         fmt::format("each of the loader's {} workers gives the same samples, so an epoch has them {} times",
                     pass.workers, pass.workers));
  }

  /// Ranks may have data sets of their own, so an index names a sample only under a sampler that splits one over all.
  void check_ranks(const Epoch& epoch) {
    const LoaderPass& first = epoch[0];
    const bool by_index = first.shards == std::ssize(epoch);
    std::set<std::pair<std::int64_t, std::int64_t>> all;
    std::int64_t drawn = 0;
    for (const LoaderPass& pass : epoch) {
      if (!by_index && epoch.size() > 1 && !is_nearly_distinct(pass.rows)) return;
      std::set<std::pair<std::int64_t, std::int64_t>> own;
      for (std::size_t i = 0; i < (by_index ? pass.indices : pass.rows).size(); ++i)
        own.emplace(i < pass.indices.size() ? pass.indices[i] : 0, by_index ? 0 : pass.rows[i]);
      drawn += std::ssize(own);
      all.merge(own);
    }
    // A sampler pads, and a loader drops, less than a batch on each rank.
    const std::int64_t slack = first.batch_size * std::ssize(epoch);
    // Ranks with the very same batches are for ranks-distinct.
    const bool are_copies = epoch.size() > 1 && epoch[1].indices == first.indices && epoch[1].rows == first.rows;
    if (are_copies) return;
    if (drawn - std::ssize(all) >= slack) {
      return tell(kRanksOverlap, first,
                  fmt::format("the ranks' shares overlap: {} of {} in one pass had been drawn by another rank too",
                              drawn - std::ssize(all), counted(drawn, "sample")));
    }
    if (!first.shards || !first.size || !std::ranges::all_of(epoch, &LoaderPass::complete)) return;
    std::int64_t indices = 0;
    for (const LoaderPass& pass : epoch) indices += std::ssize(pass.indices);
    if (indices + slack > *first.size || (*first.shards == 1 && epoch.size() > 1)) return;
    tell(kSamplesLeftOut, first,
         fmt::format("an epoch has only {} of the data set's {}, over {}", indices, counted(*first.size, "sample"),
                     counted(std::ssize(epoch), "rank")));
  }
};

}  // namespace

Property data_covered() {
  return {"data-covered",
          "safety",
          "An epoch has each sample once, over all ranks and workers. Shuffling and augmentation do not repeat.",
          "The first passes over each loader that is trained on are listed, by index or by a digest of each sample, "
          "with the generators that its workers draw from. Exercised by such a pass.",
          "give each rank and worker its own share and its own seed, anew for each epoch",
          {make_check<DataCovered>},
          "a DataLoader, or `Loop::epoch`",
          "sample",
          /*of_whole_run=*/true};
}

}  // namespace misstep::checker
