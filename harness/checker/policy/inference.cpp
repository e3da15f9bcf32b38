#include "harness/checker/policy/inference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/checker/ledger/sketch.h"
#include "harness/support/json_writer.h"
#include "harness/support/text.h"

namespace misstep::checker {
namespace {

/// Measured figures are written as people write them.
constexpr int kDigitsInferred = 6;
constexpr int kDigitsOfClip = 3;

template <typename Value>
std::string json_of(const Value& value, int digits = kDigitsInferred) {
  JsonWriter json;
  if constexpr (std::is_floating_point_v<Value>) {
    value == std::round(value) ? json.value(value) : json.rounded(value, digits);
  } else {
    json.value(value);
  }
  return json.take();
}

}  // namespace

template <typename Values>
void Inference::offer(const std::string& key, const Values& values) {
  if (values.empty() || keys_.contains(key)) return;
  for (const auto& value : values) keys_[key].push_back(json_of(value));
}

Inference::Inference(const CleanRun& clean, const Survey& survey, const RunEnd& end)
    : clean_(clean), survey_(survey), end_(end), bad_losses_(survey.ranks.size()) {
  if (clean.main().samples.empty()) return;
  offer_one("precision", clean.precision);
  offer_one("accumulation", clean.window);
  offer_one("ranks", clean.ranks);
  if (clean.has_scaler) offer_one("scaler.initial", clean.first_scale);
  if (!clean.has_scaler && clean.precision == Precision::fp16) offer_one("scaler", std::nullopt);
  infer_update();
  infer_schedule();
}

void Inference::infer_update() {
  const OptimizerProfile& profile = clean_.main();
  const history::Start& start = *profile.start;
  if (const auto name = from_name<OptimizerPolicy::Name>(folded(start.optimizer.value_or("")))) {
    offer_one("optimizer.name", *name);
    if (start.weight_decay) offer_one("optimizer.weight_decay", *start.weight_decay);
    if (start.beta1 && start.beta2) offer_one("optimizer.betas", std::array{*start.beta1, *start.beta2});
    if (start.momentum) offer_one("optimizer.momentum", *start.momentum);
  }
  const UpdateSample& first = profile.samples.front();
  const auto limit =
      first.clip_limit && (!first.clip || first.clip->by_norm) ? first.clip_limit : profile.weighting.clip_by_hand;
  if (limit) keys_["clip_norm"] = {json_of(*limit, kDigitsOfClip)};
  // A LibTorch loop, which names no optimizer, clips where the probe does not look.
  if (!limit && !first.clip && start.optimizer) offer_one("clip_norm", std::nullopt);
  if (profile.tail) offer_one("tail", profile.tail->kind);

  const Weighting& weighting = profile.weighting;
  const auto is_one = [&](const std::optional<double>& total) {
    return total && nearly_equal(*total, 1, weighting.tolerance);
  };
  if (!is_one(weighting.total) || !weighting.one_term) return;
  const bool counts_batches = !profile.tail_total || is_one(profile.tail_total);
  std::vector<Normalise> fits;
  if (weighting.is(Proportion::units) && counts_batches) fits.push_back(Normalise::units);
  if (weighting.is(Proportion::even) && counts_batches) fits.push_back(Normalise::batches);
  // Where the run cannot tell them apart, a division by a constant is what most loops have.
  if (weighting.is(Proportion::even))
    fits.insert(profile.tail_total && counts_batches ? fits.end() : fits.begin(), Normalise::fixed);
  offer("normalise", fits);
}

void Inference::infer_schedule() {
  const RateCurve& curve = clean_.main().rates;
  const bool cut = clean_.end.cut;
  if (curve.pace() == Pace::batch || (cut && !curve.moves())) return;
  using enum SchedulePolicy::Name;
  std::vector names{constant, warmup, cosine, one_cycle};
  std::erase_if(names, [&](SchedulePolicy::Name name) { return !curve.has_shape(name, cut); });
  // Two points lie on any curve.
  if (names.size() != 1 || (curve.moves() && curve.steps().size() < 4)) return;
  offer("schedule.name", names);
  if (curve.moves())
    offer_one("schedule.every",
              curve.moves_only_between_epochs() ? SchedulePolicy::Every::epoch : SchedulePolicy::Every::update);
  if (curve.rise() > 0) offer_one("schedule.warmup", curve.rise());
  if (keys_.contains("optimizer.name")) offer_one("optimizer.lr", std::ranges::max(curve.steps()));
}

void Inference::see(const Evidence& evidence) {
  const Window& window = evidence.window;
  if (evidence.harmed_before) return;
  for (const RankWindow& rank : window.ranks) {
    const Answers& answers = evidence.ruling(rank).answers;
    for (const Answers::ToBadLoss& answer : answers.bad_losses) offer("bad_loss", answer.fits);
    // Under a fault that lasts, a stop may be the patience's.
    if (!survey_.endless_fault || !rank.stopped()) offer("bad_grads", answers.bad_grads);
    offer("oom", answers.oom);
    if (answers.buffers) offer_one("on_skip.buffers", *answers.buffers);
    if (!evidence.before_faults && !rank.repeats_batch)
      bad_losses_[rank.rank] += std::ranges::count_if(rank.batches, &BatchRecord::bad_loss);
  }
  if (evidence.rulings.over_skip) offer_one("on_skip.schedule", evidence.rulings.over_skip->schedule);
  const Ruling& ruling = evidence.ruling(window.ranks[0]);
  if (!evidence.before_faults && window.troubled()) ++bad_windows_;
  had_respite_ = had_respite_ || (bad_windows_ > 0 && !window.troubled());
  if (clean_.has_scaler && ruling.judged) see_scale(window.ranks[0], ruling);
}

void Inference::see_scale(const RankWindow& rank, const Ruling& ruling) {
  clean_windows_ = ruling.overflow ? 0 : clean_windows_ + 1;
  overflows_ += ruling.overflow ? 1 : 0;
  if (rank.scale_after == rank.scale || ruling.overflow != (rank.scale_after < rank.scale)) return;
  offer_one(ruling.overflow ? "scaler.backoff" : "scaler.growth", rank.scale_after / rank.scale);
  if (!ruling.overflow) offer_one("scaler.interval", clean_windows_);
  if (ruling.overflow && overflows_ > 1) offer_one("scaler.hysteresis", overflows_);
  clean_windows_ = overflows_ = 0;
}

void Inference::infer_patience(Keys& keys) const {
  // A stop for one bad window says more of `bad_grads` or `oom`.
  if (survey_.harmed_after || bad_windows_ < (survey_.endless_fault ? 1 : 2)) return;
  if (end_.outcome == Outcome::completed && survey_.endless_fault) keys["patience"] = {"null"};
  if (end_.outcome != Outcome::stopped) return;
  const std::int64_t losses = std::ranges::max(bad_losses_);
  for (const std::string_view reset : kNames<PatiencePolicy::Reset>) {
    if (had_respite_ && reset == name_of(PatiencePolicy::Reset::clean)) continue;
    for (const auto& [counts, count] : {std::pair("window", bad_windows_), std::pair("loss", losses)}) {
      if (count > 0)
        keys["patience"].push_back(
            fmt::format(R"({{"limit": {}, "counts": "{}", "reset": "{}"}})", count - 1, counts, reset));
    }
  }
}

Inference::Keys Inference::keys() const {
  Keys keys = keys_;
  infer_patience(keys);
  return keys;
}

}  // namespace misstep::checker
