#pragma once

#include <array>
#include <string_view>

namespace misstep {

struct DefectInfo {
  std::string_view name;
  std::string_view mistake;
  std::string_view trigger;
  std::string_view caught_by;
};

/// The bugs that can be planted in the built-in loop. harness/worker/defects has the code of each.
inline constexpr auto kDefectCatalogue = std::to_array<DefectInfo>({
    {"mean-of-means", "Averages the batches' means, whatever their units.", "Unequal units.", "accumulation-exact"},
    {"missing-division", "Sums the batches' losses.", "Accumulation above 1.", "accumulation-exact"},
    {"tail-window-underweighted", "Divides a short window by the full accumulation.", "A tail.", "accumulation-exact"},
    {"clip-before-unscale", "Clips the gradient while it is still scaled.", "fp16 with clipping.",
     "accumulation-exact"},
    {"zero-grad-inside-window", "Clears the gradient before every backward pass.", "Accumulation above 1.",
     "batch-used-once"},
    {"retry-counts-twice", "Keeps the gradient of a backward pass that ran out of memory.",
     "An allocation failure in backward, under `oom: split`.", "batch-used-once"},
    {"backward-before-test", "Runs backward before it tests the loss, then moves on without clearing.",
     "A non-finite loss that should be dropped.", "batch-used-once"},
    {"scheduler-each-microbatch", "Advances the schedule after every batch.", "A schedule, and accumulation above 1.",
     "schedule-follows-updates"},
    {"scheduler-advances-on-skip", "Advances the schedule on a skipped window.", "A schedule, and a skip.",
     "schedule-follows-updates"},
    {"ema-each-microbatch", "Moves the EMA after every batch.", "An EMA.", "schedule-follows-updates"},
    {"scale-never-backs-off", "Skips an overflowing window and leaves the scale alone.", "An fp16 overflow.",
     "scale-follows-policy"},
    {"scale-grows-to-inf", "Lets the scale grow past the largest float.", "A huge scale over zero gradients.",
     "scale-follows-policy"},
    {"patience-off-by-one", "Allows one more failure than the limit.", "Just enough failures to stop.",
     "patience-exact"},
    {"patience-never-reset", "Does not clear the count after a clean step.", "Bursts that are each within the limit.",
     "patience-exact"},
    {"skips-forever-at-min-scale", "Never stops once the scale can fall no further.", "Endless fp16 overflows.",
     "patience-exact"},
    {"skips-forever-silently-bf16", "Counts failures only under a dynamic scaler.", "Endless bad gradients, no scaler.",
     "patience-exact"},
    {"skip-by-zeroing-gradients", "Skips by zeroing the gradient, and still steps the optimizer.", "Any skip.",
     "skip-is-noop"},
    {"bf16-has-no-guard", "Tests gradients only under a scaler.", "A bad gradient in bf16 or fp32.", "state-finite"},
    {"clip-turns-inf-into-nan", "Leaves infinite gradients to the clipper, which multiplies them by zero.",
     "An infinite gradient.", "state-finite"},
    {"batchnorm-poisoned", "Keeps the running statistics of a skipped batch.", "A NaN activation before BatchNorm.",
     "state-finite"},
    {"nan-checkpoint-evicts-good", "Tests for finiteness neither before a step nor before a save.",
     "A bad gradient, with checkpoints.", "state-finite"},
    {"stale-nan-grads-after-skip", "Does not clear the gradient of a skipped window.", "One bad gradient.", "recovers"},
    {"graph-kept-by-continue", "Holds a dropped loss, and its graph, through the next forward pass.",
     "A non-finite loss that is dropped.", "memory-released"},
    {"snn-state-not-reset", "Leaves the neurons' state, and its graph, for the next batch.", "The `snn` model.",
     "memory-released"},
    {"loss-scales-diverge", "Reads the overflow flag before the vote has come back.",
     "A bad gradient on one rank, after the reduction.", "ranks-agree"},
    {"ranks-share-data", "Deals every rank the samples of rank 0.", "Several ranks.", "ranks-distinct"},
    {"ranks-share-noise-seed", "Seeds every rank's noise alike.", "Several ranks, with dropout.", "ranks-distinct"},
    {"one-rank-skips-backward", "Sends no gradients when it has dropped the window's last batch.",
     "A non-finite loss on one rank.", "no-deadlock"},
    {"one-rank-oom", "Recovers from a lack of memory alone, without telling its peers.",
     "An allocation failure on one rank.", "no-deadlock"},
    {"uneven-inputs", "Stops joining collectives when its data has ended.", "One rank's data ending early.",
     "no-deadlock"},
    {"mismatched-metric-collectives", "Reduces a metric that only a rank with a bad batch logs.",
     "A non-finite loss or an unlabelled batch on one rank.", "no-deadlock"},
    {"unseeded-shuffle", "Shuffles the data with a fresh seed in every run.", "None.", "rerun-identical"},
    {"loss-divided-by-zero", "Sums the loss and divides by the units again, without a floor.",
     "A batch without labels.", "nan-only-when-injected"},
    {"scaler-not-restored", "Resumes with a new scaler.", "A restart after the scale has moved.", "resume-identical"},
    {"rng-not-restored", "Resumes with its random numbers at their beginning.", "A restart, with dropout.",
     "resume-identical"},
    {"patience-not-restored", "Resumes with a patience count of zero.", "A restart inside a bad streak.",
     "resume-identical"},
    {"libtorch-options-not-restored",
     "Resumes with the learning rate that it was built with, and schedules from there.",
     "A restart after the rate has changed.", "resume-identical"},
    {"data-position-not-restored", "Resumes with the first samples of the epoch.", "A restart inside an epoch.",
     "resume-identical"},
    {"checkpoint-overwritten-in-place", "Writes each checkpoint over the last one.", "A restart during a save.",
     "resume-identical"},
});

}  // namespace misstep
