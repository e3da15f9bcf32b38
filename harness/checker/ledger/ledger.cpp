// The ledger's reading: from events to looks. links.cpp solves them.

#include "harness/checker/ledger/ledger.h"

#include <algorithm>
#include <utility>

#include "harness/support/assert.h"
#include "harness/support/overloaded.h"

namespace misstep::checker {
namespace {

/// A few times the worst residual that was measured on sound loops, by the type of `.grad`.
double rounding_of(Precision precision) {
  return precision == Precision::bf16 ? 1.5e-2 : precision == Precision::fp16 ? 4e-3 : 3e-5;
}

/// More backward passes, clips and updates than any batch has. A batch's number times this still fits.
constexpr std::int64_t kMeasurementsInBatch = 1 << 9;

}  // namespace

Ledger::Ledger(const history::History& history, std::int64_t optimizer, const std::vector<std::int64_t>& passed)
    : optimizer_(optimizer), ranks_(history.ranks()) {
  for (int rank = 0; rank < history.ranks(); ++rank) {
    ranks_[rank].stream = history.stream(rank);
    ranks_[rank].announcements_left = passed.at(rank);
  }
}

Ledger::Entry Ledger::next(int rank) {
  Rank& own = ranks_[rank];
  const bool has_event = !own.unread.empty() || read(rank);
  MISSTEP_ASSERT(has_event);
  while (own.solved < own.unread.front().second) {
    const bool solved = solve_next(rank);
    MISSTEP_ASSERT(solved);
  }
  Entry entry = std::move(own.unread.front().first);
  own.unread.pop_front();
  if (entry.composition || entry.contribution) drop_old_offers();
  return entry;
}

bool Ledger::read(int rank) {
  Rank& own = ranks_[rank];
  if (own.ended) return false;
  const history::End waits{history::Ending::blocked};
  Entry entry{own.stream->next().value_or(waits), own.stream->place().line};
  if (std::holds_alternative<history::Collective>(entry.event) && --own.announcements_left < 0) entry.event = waits;
  keep_time(own, entry.event);
  entry.collectives = own.collectives;
  own.ended = std::holds_alternative<history::End>(entry.event);
  add_looks(rank, entry);
  own.unread.emplace_back(std::move(entry), own.looks);
  return true;
}

void Ledger::keep_time(Rank& rank, const history::Event& event) const {
  using namespace history;
  const auto measure = [&](const Lane& lane) {
    if (rank.sharded && lane.value_or(0) == optimizer_)
      rank.collectives = std::max(rank.collectives + 1, rank.batch.batch * kMeasurementsInBatch);
  };
  std::visit(Overloaded{
                 [&](const Start& start) {
                   if (start.lane.value_or(0) != optimizer_ || !start.sharded.value_or(false)) return;
                   rank.sharded = true;
                   rank.collectives = 0;
                 },
                 [&](const Collective& collective) { rank.collectives += collective.is_of_all() && !rank.sharded; },
                 [&](const Backward& pass) { measure(pass.lane); },
                 [&](const Clip& clip) { measure(clip.lane); },
                 [&](const Gradient& gradient) { measure(gradient.lane); },
                 [](const auto& /*other*/) {},
             },
             event);
}

void Ledger::add_looks(int rank, Entry& entry) {
  using Kind = Look::Kind;
  Rank& own = ranks_[rank];
  const bool follows_collective = own.collectives > own.collectives_at_look;
  const auto add = [&](Kind kind, std::optional<history::Summary> seen) -> Look& {
    ++own.looks;
    own.collectives_at_look = own.collectives;
    return own.unsolved.emplace_back(Look{kind, std::move(seen), own.batch.batch, own.collectives, follows_collective});
  };
  const auto is_ours = [&](const auto& event) { return event.lane.value_or(0) == optimizer_; };
  std::visit(Overloaded{
                 [&](const history::Start& start) {
                   if (is_ours(start) && start.precision) own.rounding = rounding_of(*start.precision);
                 },
                 [&](const history::Batch& batch) {
                   own.batch = batch;
                   own.weighted_units.reset();
                 },
                 [&](const history::Loss& loss) {
                   own.batch.units = loss.units.value_or(own.batch.units);
                   own.weighted_units = loss.weighted_units;
                 },
                 [&](const history::Backward& pass) {
                   if (!is_ours(pass)) return;
                   entry.contribution = std::make_shared<Contribution>(
                       Contribution{rank, own.batch.batch, own.looks, own.batch.units, own.batch.samples,
                                    own.batch.scale, pass.seed, pass.site.value_or(""), pass.terms.value_or(1) == 1,
                                    pass.linear.value_or(true), pass.completed, pass.added.zero()});
                   entry.contribution->weighted_units =
                       own.weighted_units.value_or(static_cast<double>(own.batch.units));
                   add(Kind::before_backward, pass.before).cleared_at = pass.cleared_at;
                   Look& look = add(Kind::backward, pass.after);
                   look.added = pass.added;
                   look.contribution = entry.contribution;
                 },
                 [&](const history::Clip& clip) {
                   if (!is_ours(clip)) return;
                   add(Kind::before_clip, clip.before);
                   add(Kind::clip, clip.after).clip = std::make_shared<const history::Clip>(clip);
                 },
                 [&](const history::Gradient& gradient) {
                   if (!is_ours(gradient)) return;
                   if (gradient.sent) add(Kind::sent, gradient.sent);
                   entry.composition = std::make_shared<Composition>();
                   add(gradient.sent ? Kind::reduced : Kind::update, gradient.held).for_update = entry.composition;
                 },
                 [](const auto& /*other*/) {},
             },
             entry.event);
}

}  // namespace misstep::checker
