#pragma once

// What a loop was measured to do when nothing was wrong.

#include <optional>
#include <string>
#include <vector>

#include "harness/checker/script/course.h"

namespace misstep::checker::script {

/// What became of a window at an epoch's end.
struct TailSeen {
  Tail kind = Tail::step;
  bool light = false;  ///< Stepped, and divided as if it were whole.
  std::int64_t batches = 0;
  const Span* span = nullptr;
};

/// Of the quiet windows, in order.
std::vector<TailSeen> tails_of(const Study& study, const Course& course);

/// The total weight of a whole window, if it is the same in all that are quiet. Clipping by hand makes it vary.
std::optional<double> usual_total(const Course& course);

/// Whether the rate changes between batches of a window, between windows, or not within an epoch.
enum class Pace { batch, update, slower };
Pace pace_of_schedule(const Course& course);

struct Loop {
  int ranks = 1;
  std::int64_t batches = 0;
  std::int64_t window = 1;
  std::int64_t optimizers = 1;
  std::int64_t updates = 0;                 ///< Applied ones.
  std::int64_t steady = 0;                  ///< The first batch of a whole window, once the scale has settled.
  std::optional<std::int64_t> epoch;        ///< Its length, if one ended.
  std::optional<std::int64_t> sound_until;  ///< The batch from which its state was non-finite, if it became so.
  std::vector<std::int64_t> saves;
  bool cut = false;
  bool has_scaler = false;
  bool on_gpu = false;
  bool redirected = false;
  /// A few lines for the user, each a label, a colon and a text.
  std::vector<std::string> lines;
};

/// The study must have a course.
Loop learn_loop(const Study& clean);

Precision precision_of(const Trace& trace);

/// The first of the windows at the run's end after which `count` of its state stayed above what it was at the start.
const Span* lasting_from(const Course& course, std::int64_t (*count)(const history::State&));
/// Where the weights or the optimizer's state became non-finite for good. A loop may still roll them back.
const Span* poisoning(const Course& course);

}  // namespace misstep::checker::script
