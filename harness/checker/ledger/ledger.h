#pragma once

// Follows each backward pass's gradient to the update that used it.
//
// The probe sketches the accumulated gradient before each backward pass, around each clip and at each update, and also
// each pass's own gradient. Every such look must be a multiple of the one before plus the pass's own, or of that summed
// over the ranks: 1 if the sum was kept, 0 if it was cleared. Each link has one unknown, and the product of those that
// follow a pass is its share of the update. Fitting a whole window at once would fail on identical batches and on long
// windows. A loop may also move each pass's gradient to a buffer of its own and clear it. Its update is then a multiple
// of the sum of the last few that were cleared.

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "harness/checker/ledger/composition.h"
#include "harness/checker/ledger/sketch.h"
#include "harness/history/history.h"

namespace misstep::checker {

/// One optimizer's ledger, on all ranks. It reads no further ahead than the ranks' reductions make it.
class Ledger {
 public:
  struct Entry {
    history::Event event;
    int line = 0;
    std::int64_t collectives = 0;                ///< That the rank had announced by then.
    std::shared_ptr<Contribution> contribution;  ///< Of this optimizer's backward pass.
    std::shared_ptr<Composition> composition;    ///< Of its final gradient.
  };

  /// A rank's events end at its first collective beyond those that it has `passed`.
  Ledger(const history::History& history, std::int64_t optimizer, const std::vector<std::int64_t>& passed);

  /// The rank's next event. Its last is an End, and it must not be asked for more.
  Entry next(int rank);

 private:
  /// One look at the gradient.
  struct Look {
    enum class Kind { before_backward, backward, before_clip, clip, sent, reduced, update };
    Kind kind = Kind::update;
    std::optional<history::Summary> seen;  ///< Unset after a backward pass that was not looked at.
    std::int64_t batch = 0;
    std::int64_t collectives = 0;
    bool follows_collective = false;
    history::Source cleared_at;
    history::Summary added;
    std::shared_ptr<Contribution> contribution;
    std::shared_ptr<const history::Clip> clip;
    std::shared_ptr<Composition> for_update;
  };
  struct Held {
    Estimate estimate;
    bool finite = true;
    Composition composition;
  };
  /// What a rank held as it went into a collective.
  struct Offer {
    Look::Kind kind;
    std::int64_t collectives;
    Held held;
  };
  struct Rank {
    std::optional<history::Stream> stream;
    std::deque<std::pair<Entry, std::int64_t>> unread;  ///< Each with the number of looks up to its last.
    std::deque<Look> unsolved;
    std::deque<Held> recent;  ///< After each of the last few looks.
    std::deque<Offer> offers;
    std::deque<Held> set_aside;  ///< What was cleared before an update saw it, and may have been kept elsewhere.
    std::vector<std::shared_ptr<Contribution>> unseen;  ///< By any update.
    std::optional<Look> last;
    history::Batch batch;
    std::optional<double> weighted_units;  ///< Of that batch.
    double rounding = Estimate::kRounding;
    std::int64_t announcements_left = 0;
    /// Those of all ranks, which so tell what happened at the same time. Sharded ranks reduce in groups, and are in
    /// step by their batches, so for them it counts each batch's measurements from a base of its own.
    std::int64_t collectives = 0;
    bool sharded = false;
    std::int64_t collectives_at_look = 0;
    std::int64_t looks = 0;
    std::int64_t solved = 0;
    bool offered = false;
    bool solving = false;
    bool ended = false;
  };

  bool read(int rank);
  void keep_time(Rank& rank, const history::Event& event) const;
  void add_looks(int rank, Entry& entry);
  bool offer_next(int rank);
  bool solve_next(int rank);
  [[nodiscard]] static Held entering(const Rank& rank, const Look& look);
  static bool is_idle(const Rank& rank, const Look& look);
  Composition explain(int rank, const Look& look, const Held& input);
  std::optional<Composition> find_link(int rank, const Look& look, const Held& input);
  std::optional<Composition> as_reduced(int rank, const Look& look, const Held& own, double rounding);
  static std::optional<Composition> as_kept_elsewhere(Rank& rank, const Look& look, const Held& input);
  const Offer* offer_of(int peer, const Look& look);
  static void note_clearing(Rank& rank, const Look& look, const Composition& left);
  void drop_old_offers();

  std::int64_t optimizer_;
  std::vector<Rank> ranks_;
};

}  // namespace misstep::checker
