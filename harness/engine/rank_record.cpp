#include "harness/engine/rank_record.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "harness/history/codec.h"
#include "harness/support/assert.h"
#include "harness/support/secrets.h"

namespace misstep::engine {

using namespace history;

/// Large enough that copying costs few system calls, and small enough for the stack.
constexpr std::size_t kBlockBytes = 1 << 16;

RankRecord::RankRecord(int rank, const std::filesystem::path& spool)
    : rank_(rank), path_(spool), spool_(spool, std::ios::in | std::ios::out | std::ios::trunc | std::ios::binary) {}

void RankRecord::take(std::string_view line) {
  if (end_) return;
  const bool matters = may_be(line, "collective") || may_be(line, "end") || may_be(line, "rank_kill") ||
                       may_be(line, "restart") || may_be(line, "preempt");
  std::optional<Event> event = matters ? decode(line) : std::nullopt;
  if (event && std::holds_alternative<End>(*event)) return end(std::get<End>(std::move(*event)));

  if (!(spool_ << line << '\n')) throw std::system_error(errno, std::generic_category(), path_.string());
  size_ += line.size() + 1;
  if (!event) return;
  if (auto* collective = std::get_if<Collective>(&*event)) announcements_.push_back({std::move(*collective), size_});
  if (const auto* fault = std::get_if<FaultFired>(&*event)) {
    // A preemption is recorded at its SIGTERM, and again if it comes to SIGKILL.
    const bool is_again = relaunches(fault->kind) && !restarts_.try_emplace(fault->index, size_).second;
    awaits_kill_ = is_again || fault->kind == FaultKind::restart || fault->kind == FaultKind::rank_kill;
  }
}

std::vector<std::int64_t> RankRecord::restarts() const {
  std::vector<std::int64_t> fired;
  for (const auto& [index, offset] : restarts_) {
    if (announcements_.empty() || offset < announcements_.front().end_offset) fired.push_back(index);
  }
  return fired;
}

bool RankRecord::gave_no_verdict() const {
  return announcements_.empty() && end_ && (end_->ending == Ending::timeout || end_->ending == Ending::error);
}

void RankRecord::end(End end) {
  end.reason = hide_secrets(end.reason);
  if (!end_) end_ = std::move(end);
}

std::optional<Stance> RankRecord::position() const {
  if (!announcements_.empty()) return announcements_.front().collective;
  return end_ ? std::optional<Stance>(*end_) : std::nullopt;
}

void RankRecord::pass_collective() {
  MISSTEP_ASSERT(!announcements_.empty());
  announcements_.pop_front();
}

bool RankRecord::has_completed() const {
  return announcements_.empty() && end_ && end_->ending == Ending::completed && !end_->cut;
}

void RankRecord::copy_to(std::ostream& history) {
  const bool waits = !announcements_.empty();
  MISSTEP_ASSERT(waits ? announcements_.front().end_offset <= size_ : has_ended());
  spool_.seekg(0);
  char block[kBlockBytes];
  for (std::size_t left = waits ? announcements_.front().end_offset : size_; left > 0;) {
    const auto count = static_cast<std::streamsize>(std::min(left, sizeof block));
    if (!spool_.read(block, count)) throw std::system_error(errno, std::generic_category(), path_.string());
    history.write(block, count);
    left -= count;
  }
  history << encode(rank_, waits ? End{Ending::blocked} : end_.value());
}

}  // namespace misstep::engine
