#pragma once

// What a program was measured to do when nothing was wrong. The policy is inferred from it, once for all its cases.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/checker/policy/evaluations.h"
#include "harness/checker/policy/rate_curve.h"
#include "harness/checker/policy/tail.h"
#include "harness/checker/policy/weighting.h"

namespace misstep::checker {

/// One of a run's first applied updates, on rank 0.
struct UpdateSample {
  Location where;
  std::int64_t size = 0;
  double scale = 1;
  std::map<std::pair<int, std::int64_t>, Weights::OfBatch> weights;  ///< Empty unless they were measured.
  double total = 0;
  double unscaled_after_clip = 1;  ///< The factor on the gradient between its clip and the update.
  std::optional<double> clip_limit;
  std::optional<history::Clip> clip;
  bool one_term = true;
  std::string step_source;
  std::string loss_source;
};

struct OptimizerProfile {
  std::int64_t usual_size = 1;
  std::optional<history::Start> start;
  /// The losses that it follows. In a GAN the generator's loss leaves a gradient on the discriminator too, and that is
  /// meant to be cleared.
  std::set<std::string> followed_sites;
  std::set<std::string> others_sites;  ///< The losses that other optimizers follow, and it never does.
  Weighting weighting;
  bool linear = true;
  std::optional<TailSeen> tail;  ///< The first.
  std::optional<double> tail_total;
  RateCurve rates;
  std::int64_t calls = 0;
  std::int64_t updates = 0;  ///< Applied ones.
  std::int64_t skipped = 0;  ///< Windows that a bad value cost.
  bool weights_moved = false;
  bool has_ema = false;
  bool buffered = false;  ///< Its step reads buffers of the program's own.
  std::int64_t last_applied = -1;
  std::vector<UpdateSample> samples;
  std::vector<UpdateSample> samples_at_quarter_scale;

  [[nodiscard]] bool follows(const Contribution& pass) const { return followed_sites.contains(pass.site); }
};

/// How a second run with the same code compares with the first.
struct Repeatability {
  std::int64_t updates = 0;                   ///< That were compared.
  std::optional<std::int64_t> differs_after;  ///< A batch, or -1 if they start apart.
  double noise = 0;                           ///< The largest distance between their weights, over the weights' norm.
};

/// What a second clean run came to, whose epochs were cut short.
struct Shortened {
  std::int64_t from = 0;
  std::int64_t to = 0;
  std::int64_t batches = 0;
  std::int64_t evaluations = 0;
  std::int64_t saves = 0;
  bool epoch_ended = false;
  std::string problem;  ///< Why there was none.
};

struct CleanRun {
  RunEnd end;
  Survey survey;
  std::map<std::int64_t, OptimizerProfile> optimizers;
  int ranks = 1;
  std::int64_t batches = 0;
  std::int64_t window = 1;
  std::int64_t steady = 0;                  ///< The first batch of a whole window, once the scale has settled.
  std::optional<std::int64_t> epoch;        ///< Its length, if one ended.
  std::optional<std::int64_t> sound_until;  ///< The batch from which its state was non-finite, if it became so.
  std::vector<std::int64_t> saves;          ///< The batch of each of the first few thousand.
  std::int64_t bad_losses = 0;
  Precision precision = Precision::fp32;
  double first_scale = 1;
  bool has_scaler = false;
  bool on_gpu = false;
  bool redirected = false;
  std::string loss_source;
  std::string schedule_source;
  std::optional<Repeatability> rerun;
  Evaluations evaluations;
  std::optional<Shortened> shortened;  ///< `misstep test` adds it, for its report.

  /// The first optimizer's, which reports show.
  [[nodiscard]] const OptimizerProfile& main() const { return optimizers.begin()->second; }
  /// A blank one for an optimizer that the clean run did not reach.
  [[nodiscard]] const OptimizerProfile& of(std::int64_t optimizer) const;
};

/// From the history's clean run, or its first if it has no other, and from the reruns that it holds.
CleanRun study_clean_run(const history::History& history);

/// Nothing if the second run failed. `survey` is the first run's.
std::optional<Repeatability> compare_repeat(const history::History& first, const Survey& survey,
                                            const history::History& second);

/// The distance between two sketches, over the first one's norm.
double relative_distance(const history::Summary& a, const history::Summary& b);

}  // namespace misstep::checker
