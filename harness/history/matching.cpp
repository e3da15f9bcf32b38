#include "harness/history/matching.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace misstep::history {
namespace {

/// Those that it needs. A rank that the run does not have is among them, and never comes.
std::vector<std::int64_t> members_of(const Collective& collective, std::size_t ranks) {
  if (collective.peer) return {*collective.peer};
  if (collective.ranks) return *collective.ranks;
  std::vector<std::int64_t> all(ranks);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

const Collective* collective_at(Stances stances, std::int64_t rank) {
  return rank < std::ssize(stances) && stances[rank] ? std::get_if<Collective>(&*stances[rank]) : nullptr;
}

}  // namespace

std::vector<int> Matcher::advance(Stances stances) {
  for (int rank = 0; rank < std::ssize(stances); ++rank) {
    const Collective* own = collective_at(stances, rank);
    if (own == nullptr) continue;
    if (own->peer && !own->awaits) {
      ++started_[{rank, *own->peer, own->op, own->purpose}];
      return {rank};
    }
    if (own->peer) {
      if (started_[{*own->peer, rank, own->op == "send" ? "recv" : "send", own->purpose}] < *own->awaits) continue;
      ++matched_;
      return {rank};
    }
    std::vector<std::int64_t> members = members_of(*own, stances.size());
    const auto has_come = [&](std::int64_t member) {
      const Collective* other = collective_at(stances, member);
      return other != nullptr && *other == *own;
    };
    if (!std::ranges::all_of(members, has_come)) continue;
    ++matched_;
    members.push_back(rank);
    std::ranges::sort(members);
    return {members.begin(), std::unique(members.begin(), members.end())};
  }
  return {};
}

bool wait_only_for_ended(std::span<const Stance> stances) {
  std::vector<bool> is_explained;
  for (const Stance& stance : stances) is_explained.push_back(std::holds_alternative<End>(stance));
  const auto explains = [&](const Collective& own, std::int64_t member) {
    const auto* other = member < std::ssize(stances) ? std::get_if<Collective>(&stances[member]) : nullptr;
    if (other == nullptr || (*other == own && !own.peer)) return true;
    const bool disagrees = !own.peer && !other->peer && other->ranks == own.ranks;
    return is_explained[member] && !disagrees;
  };
  for (std::size_t round = 0; round < stances.size(); ++round) {
    for (std::size_t rank = 0; rank < stances.size(); ++rank) {
      const auto* own = std::get_if<Collective>(&stances[rank]);
      if (own == nullptr) continue;
      is_explained[rank] = std::ranges::all_of(members_of(*own, stances.size()),
                                               [&](std::int64_t member) { return explains(*own, member); });
    }
  }
  return std::ranges::count(is_explained, false) == 0;
}

std::string name_of_wait(const Collective& collective) {
  if (collective.peer)
    return fmt::format("{} {} rank {}", collective.op, collective.op == "send" ? "to" : "from", *collective.peer);
  return collective.ranks ? fmt::format("{} of ranks {}", collective.op, fmt::join(*collective.ranks, ", "))
                          : collective.op;
}

}  // namespace misstep::history
