#include "harness/checker/description.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "harness/checker/ledger/sketch.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

constexpr std::size_t kOptimizersDescribed = 4;
constexpr std::size_t kWeightsDescribed = 4;

std::string describe_tail(const OptimizerProfile& profile) {
  if (!profile.tail) return "";
  switch (profile.tail->kind) {
    case Tail::drop:
      return fmt::format("; the tail of {} is dropped", profile.tail->batches);
    case Tail::leak:
      return "; the tail leaks into the next epoch";
    case Tail::span:
      return "; windows span epochs";
    default:
      return fmt::format("; the tail of {} is applied{}", profile.tail->batches,
                         profile.tail_total ? fmt::format(" with a total weight of {:.3g}", *profile.tail_total) : "");
  }
}

std::string describe_layout(const CleanRun& clean) {
  const int replicas = clean.survey.replicas();
  const std::string& layout = *clean.main().start->layout;
  if (replicas == clean.ranks) return layout;
  return fmt::format("{}; {} ranks work on each batch, and share its weight", layout, clean.ranks / replicas);
}

std::string describe_weights(const OptimizerProfile& profile) {
  if (!profile.linear) return "not measured, as the loss is no multiple of a mean or a sum";
  const Weighting& usual = profile.weighting;
  const auto is_whole = [&](const UpdateSample& update) {
    return update.size == profile.usual_size && update.total != 0;
  };
  auto whole = std::ranges::find_if(profile.samples, [&](const UpdateSample& update) {
    return is_whole(update) && usual.total && nearly_equal(std::abs(update.total), *usual.total, usual.tolerance);
  });
  if (whole == profile.samples.end()) whole = std::ranges::find_if(profile.samples, is_whole);
  if (whole == profile.samples.end()) return "not measured";
  if (std::ssize(whole->weights) < whole->size)
    return fmt::format("only {} of a window's batches reach its update", whole->weights.size());
  const bool even = usual.is(Proportion::even) || whole->weights.size() == 1;
  std::vector<std::string> shown;
  for (const auto& [place, batch] : whole->weights) {
    if (shown.size() < (even ? 1 : kWeightsDescribed)) shown.push_back(fmt::format("{:.3g}", batch.weight));
  }
  return fmt::format("{}{}; {}", fmt::join(shown, ", "), even ? " for each batch" : " and so on, batch by batch",
                     profile.buffered   ? "the step reads buffers of the loop's own, so their total is not judged"
                     : !whole->one_term ? "the loss has several terms, so their total is not judged"
                     : !usual.total     ? "their total varies"
                                        : fmt::format("{:.3g} in all", whole->total));
}

std::string describe_step(const OptimizerProfile& profile) {
  if (profile.samples.empty()) return "none was applied";
  const UpdateSample& first = profile.samples.front();
  std::string text = profile.start->optimizer.value_or("by hand");
  if (!first.step_source.empty()) text += " at " + first.step_source;
  text += first.clip_limit ? fmt::format(", clipped to a {} of {:.3g}",
                                         !first.clip || first.clip->by_norm ? "norm" : "value", *first.clip_limit)
          : profile.weighting.clip_by_hand
              ? fmt::format(", clipped by hand to a norm of {:.3g}", *profile.weighting.clip_by_hand)
          : first.clip && !first.clip->limit ? ", clipped by hand"
                                             : ", with no call to clip";
  const Pace pace = profile.rates.pace();
  return text + (pace == Pace::slower  ? ""
                 : pace == Pace::batch ? "; the rate moves at every batch"
                                       : "; the rate moves at every update");
}

/// Empty if nothing is wrong with it.
std::string describe_health(const CleanRun& clean) {
  const OptimizerProfile& main = clean.main();
  std::vector<std::string> parts;
  if (clean.bad_losses > 0)
    parts.push_back(fmt::format("the loss is not finite in {} of {} batches", clean.bad_losses, clean.batches));
  if (main.skipped > 0)
    parts.push_back(fmt::format("it skipped {} of {} for non-finite values", main.skipped,
                                counted(main.skipped + main.updates, "window")));
  if (clean.sound_until)
    parts.push_back(fmt::format("the weights are not finite from batch {} on", *clean.sound_until));
  if (!main.weights_moved) parts.emplace_back("the weights never move");
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

std::vector<std::string> describe_clean_run(const CleanRun& clean) {
  const OptimizerProfile& main = clean.main();
  std::int64_t parameters = 0;
  for (const auto& [number, profile] : clean.optimizers) parameters += profile.start ? profile.start->parameters : 0;
  std::vector<std::string> lines{fmt::format("model: {} on {}, {}", counted(parameters, "parameter"),
                                             main.start ? main.start->device : "cpu", counted(clean.ranks, "rank"))};
  if (main.start && main.start->layout) lines.push_back("layout: " + describe_layout(clean));
  if (main.start && main.start->compiler) lines.push_back("compiled: with the backend " + *main.start->compiler);
  if (!clean.loss_source.empty()) lines.push_back("loss: made at " + clean.loss_source);
  const bool shows_epochs = clean.epoch && (*clean.epoch != clean.window || clean.window == 1);
  lines.push_back(fmt::format("windows: {} for each update (accumulation {}); {}{}",
                              counted(clean.window, "batch", "batches"), clean.window,
                              shows_epochs ? fmt::format("epochs of {}", counted(*clean.epoch, "batch", "batches"))
                              : clean.end.cut && !clean.epoch ? "no epoch ended in these batches"
                                                              : "no further epochs",
                              describe_tail(main)));
  lines.push_back("weights: " + describe_weights(main));
  lines.push_back(fmt::format("precision: {}, {}", name_of(clean.precision),
                              clean.has_scaler ? fmt::format("with a GradScaler that starts at {:g}", clean.first_scale)
                                               : "with no GradScaler"));
  for (std::size_t described = 0; const auto& [number, profile] : clean.optimizers) {
    if (described++ < kOptimizersDescribed) lines.push_back("update: " + describe_step(profile));
  }
  if (const auto& metrics = clean.evaluations.metrics; !metrics.empty())
    lines.push_back(fmt::format("metric: {} at {}, the first after batch {}",
                                counted(std::ssize(metrics), "evaluation"),
                                metrics[0].source.value_or("an unknown line"), metrics[0].batch));
  if (const auto& seen = clean.shortened; seen && seen->problem.empty())
    lines.push_back(
        fmt::format("shortened: for the cases that end in /short, an epoch has {} of its {}; in {} that gave {} and {}",
                    seen->to, counted(seen->from, "batch", "batches"), counted(seen->batches, "batch", "batches"),
                    counted(seen->evaluations, "evaluation"), counted(seen->saves, "save")));
  if (const std::string health = describe_health(clean); !health.empty())
    lines.push_back("health: with no fault injected, " + health);
  if (clean.redirected)
    lines.emplace_back(
        "device: redirected from CUDA to the CPU, which tests the loop's decisions and not a GPU's numerics");
  return lines;
}

std::vector<std::string> out_of_reach(const CleanRun& clean) {
  if (!clean.end.cut) return {};
  const Shortened seen = clean.shortened.value_or(Shortened{});
  std::vector<std::string> missed{
      fmt::format("all that comes after batch {}{}{}", clean.batches - 1,
                  seen.epoch_ended ? ", but for what shortened epochs bring near"
                  : clean.epoch    ? ""
                                   : ", such as an epoch's end and its tail",
                  clean.saves.empty() && seen.saves == 0 ? "; no checkpoint was saved by then" : "")};
  if (!seen.problem.empty()) missed.push_back("shortened epochs: " + seen.problem);
  if (seen.epoch_ended && !clean.epoch && (seen.from - seen.to) % clean.window != 0) {
    missed.push_back(
        fmt::format("an epoch's tail of {}: the loop may count its batches from elsewhere than `len(loader)`",
                    counted(seen.from % clean.window, "batch", "batches")));
  }
  return missed;
}

}  // namespace misstep::checker
