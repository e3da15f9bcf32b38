#include "harness/checker/script/flow.h"

#include <algorithm>
#include <utility>

#include "harness/checker/sketch.h"
#include "harness/support/overloaded.h"

namespace misstep::checker::script {
namespace {

using history::Backward;
using history::Clip;
using history::Summary;

/// Bounds the work on a loop that never clears its gradient.
constexpr std::size_t kMostShares = 2048;
/// A communication hook may send the gradient in half precision.
constexpr double kCompressedRounding = 1e-2;

/// From one look at the gradient to the next.
struct Link {
  enum class Kind { entry, backward, clip };
  Kind kind;
  std::size_t step;
  const Summary* seen;  ///< Null after a backward pass that was not looked at.
  std::size_t collectives;
  bool may_reduce;
  // Once solved:
  Estimate result;
  bool finite = true;
  Content content;
};

struct Chain {
  const LaneTrace* lane = nullptr;
  std::vector<Link> links;
  std::size_t solved = 0;
  bool solving = false;
};

Chain chain_of(const LaneTrace& lane) {
  Chain chain{&lane};
  for (std::size_t i = 0; i < lane.steps.size(); ++i) {
    const Step& step = lane.steps[i];
    const bool may_reduce = step.collectives > (i > 0 ? lane.steps[i - 1].collectives : 0);
    const auto add = [&](Link::Kind kind, const Summary* seen) {
      chain.links.push_back({kind, i, seen, step.collectives, may_reduce});
    };
    std::visit(Overloaded{[&](const Backward& pass) {
                            add(Link::Kind::entry, &pass.before);
                            add(Link::Kind::backward, pass.after ? &*pass.after : nullptr);
                          },
                          [&](const Clip& clip) {
                            add(Link::Kind::entry, &clip.before);
                            add(Link::Kind::clip, &clip.after);
                          },
                          [&](const Update& update) { add(Link::Kind::entry, &update.gradient.held); }},
               step.what);
  }
  return chain;
}

/// The gradient as it enters a link.
struct Input {
  Estimate estimate;
  bool finite = true;
  Content content;
};

Content times(Content content, double factor) {
  for (Share& share : content.shares) share.factor *= factor;
  content.since_clip *= factor;
  return content;
}

class Solver {
 public:
  Solver(const Trace& trace, std::int64_t lane) : flows_(trace.ranks.size()) {
    for (const RankTrace& rank : trace.ranks) {
      const auto found = rank.lanes.find(lane);
      chains_.push_back(found != rank.lanes.end() ? chain_of(found->second) : Chain{});
      const auto precision = found != rank.lanes.end() ? found->second.start.precision : std::nullopt;
      if (precision)
        rounding_ = precision == Precision::bf16 ? 1.5e-2 : precision == Precision::fp16 ? 4e-3 : rounding_;
    }
  }

  std::vector<Flow> solve() && {
    for (int rank = 0; rank < std::ssize(chains_); ++rank) solve_up_to(rank, chains_[rank].links.size());
    for (int rank = 0; rank < std::ssize(chains_); ++rank) collect(rank);
    return std::move(flows_);
  }

 private:
  /// False if that would need the very link that is being solved.
  bool solve_up_to(int rank, std::size_t count) {
    Chain& chain = chains_[rank];
    if (chain.solved >= count) return true;
    if (std::exchange(chain.solving, true)) return false;
    for (; chain.solved < count; ++chain.solved) solve_link(rank, chain.solved);
    chain.solving = false;
    return true;
  }

  [[nodiscard]] Input input_of(int rank, std::size_t index) const {
    const Chain& chain = chains_[rank];
    Input input;
    if (index > 0)
      input = {chain.links[index - 1].result, chain.links[index - 1].finite, chain.links[index - 1].content};
    if (chain.links[index].kind != Link::Kind::backward) return input;
    const auto& pass = std::get<Backward>(chain.lane->steps[chain.links[index].step].what);
    input.estimate.add(1, pass.added, rounding_);
    input.finite = input.finite && pass.added.finite();
    if (!pass.added.zero()) input.content.shares.push_back({rank, chain.links[index].step});
    input.content.measured = input.content.measured && pass.completed;
    if (input.content.shares.size() > kMostShares) {
      input.content.shares.erase(input.content.shares.begin());
      input.content.measured = false;
    }
    return input;
  }

  void solve_link(int rank, std::size_t index) {
    Link& link = chains_[rank].links[index];
    const Step& step = chains_[rank].lane->steps[link.step];
    Input input = input_of(rank, index);
    link.result = link.seen != nullptr ? Estimate(*link.seen, rounding_) : input.estimate;
    link.finite = link.seen != nullptr ? link.seen->finite() : input.finite;
    const bool follows_clip = index > 0 && chains_[rank].links[index - 1].kind == Link::Kind::clip;
    const bool clipped_away =
        follows_clip && chains_[rank].links[index - 1].seen->zero() && std::holds_alternative<Update>(step.what);

    if (link.kind == Link::Kind::clip) {
      input.content.clip = &std::get<Clip>(step.what);
      input.content.since_clip = 1;
    } else if (link.seen != nullptr && link.seen->zero() && !clipped_away) {
      link.content = {.repaired = !input.finite && std::holds_alternative<Update>(step.what)};
      return;
    } else if (link.seen != nullptr && link.finite) {
      if (auto content = explain(rank, index, input)) {
        link.content = std::move(*content);
        return;
      }
      if (index == 0) return;  // From before the first batch.
      if (input.finite && input.content.measured) input.content.broken_at = step.batch;
      input.content.measured = false;
    }
    link.content = std::move(input.content);
    link.content.repaired = link.content.repaired || (!input.finite && link.finite);
    link.content.measured = link.content.measured && link.finite && input.finite;
  }

  std::optional<Content> explain(int rank, std::size_t index, const Input& input) {
    const std::vector<Link>& links = chains_[rank].links;
    const Link& link = links[index];
    const auto local = [&]() -> std::optional<Content> {
      const auto factor = input.finite ? input.estimate.factor_to(*link.seen) : std::nullopt;
      return factor ? std::optional(times(input.content, *factor)) : std::nullopt;
    };
    // Where all ranks have the same data, both fit. Nothing is reduced on the way into a backward pass, as a rule.
    const bool enters_backward = index + 1 < links.size() && links[index + 1].kind == Link::Kind::backward;
    std::optional<Content> content = enters_backward ? local() : reduced(rank, index, input, rounding_);
    if (!content) content = enters_backward ? reduced(rank, index, input, rounding_) : local();
    if (!content) content = reduced(rank, index, input, kCompressedRounding);
    // The loop may have put back a copy from before a pass that it did not want.
    for (std::size_t back = 1; !content && back <= std::min<std::size_t>(index, 4); ++back) {
      const std::size_t earlier = index - back;
      const auto factor = links[earlier].finite ? links[earlier].result.factor_to(*link.seen) : std::nullopt;
      if (factor) content = times(links[earlier].content, *factor);
    }
    return content;
  }

  std::optional<Content> reduced(int rank, std::size_t index, const Input& own, double rounding) {
    const Link& link = chains_[rank].links[index];
    if (!link.may_reduce || chains_.size() < 2 || !own.finite) return std::nullopt;
    Input sum = own;
    for (int peer = 0; peer < std::ssize(chains_); ++peer) {
      if (peer == rank) continue;
      const std::vector<Link>& links = chains_[peer].links;
      std::size_t match = std::ranges::lower_bound(links, link.collectives, {}, &Link::collectives) - links.begin();
      if (link.kind == Link::Kind::backward && match + 1 < links.size() && links[match + 1].kind == link.kind) ++match;
      if (match == links.size() || !solve_up_to(peer, match)) return std::nullopt;
      const Input theirs = input_of(peer, match);
      if (!theirs.finite) return std::nullopt;
      for (std::size_t i = 0; i < sum.estimate.sketch.size(); ++i) sum.estimate.sketch[i] += theirs.estimate.sketch[i];
      sum.estimate.slack += theirs.estimate.slack;
      merge(sum.content, theirs.content);
    }
    sum.estimate.slack *= std::max(rounding / rounding_, 1.0);
    const auto factor = sum.estimate.factor_to(*link.seen);
    return factor ? std::optional(times(std::move(sum.content), *factor)) : std::nullopt;
  }

  static void merge(Content& into, const Content& other) {
    const auto identity = [](const Share& share) { return std::pair(share.step, share.rank); };
    std::vector<Share> all = std::exchange(into.shares, {});
    all.insert(all.end(), other.shares.begin(), other.shares.end());
    std::ranges::sort(all, {}, identity);
    for (const Share& share : all) {
      if (!into.shares.empty() && identity(into.shares.back()) == identity(share)) {
        into.shares.back().factor += share.factor;
      } else {
        into.shares.push_back(share);
      }
    }
    into.measured = into.measured && other.measured;
    into.repaired = into.repaired || other.repaired;
    if (!into.broken_at) into.broken_at = other.broken_at;
  }

  void collect(int rank) {
    const Chain& chain = chains_[rank];
    std::vector<std::size_t> unseen;  // By any update.
    for (const Link& link : chain.links) {
      const Step& step = chain.lane->steps[link.step];
      const auto is_held = [&](std::size_t pass) {
        return std::ranges::any_of(link.content.shares,
                                   [&](const Share& share) { return share.rank == rank && share.step == pass; });
      };
      if (!unseen.empty() && link.content.shares.size() < kMostShares && !is_held(unseen.back())) {
        Clearing& clearing = flows_[rank].clearings.emplace_back(step.batch);
        if (const auto* pass = std::get_if<Backward>(&step.what)) clearing.source = pass->cleared_at;
        for (; !unseen.empty() && !is_held(unseen.back()); unseen.pop_back()) {
          const std::int64_t batch = chain.lane->steps[unseen.back()].batch;
          clearing.steps.push_back(unseen.back());
          if (clearing.batches.empty() || clearing.batches.back() != batch) clearing.batches.push_back(batch);
        }
        std::ranges::reverse(clearing.batches);
      }
      if (link.kind == Link::Kind::backward && !std::get<Backward>(step.what).added.zero()) unseen.push_back(link.step);
      if (!std::holds_alternative<Update>(step.what)) continue;
      flows_[rank].of_update[link.step] = link.content;
      unseen.clear();
    }
  }

  std::vector<Chain> chains_;
  std::vector<Flow> flows_;
  double rounding_ = 3e-5;
};

}  // namespace

std::vector<Flow> follow_gradient(const Trace& trace, std::int64_t lane) { return Solver(trace, lane).solve(); }

}  // namespace misstep::checker::script
