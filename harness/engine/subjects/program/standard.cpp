#include "harness/engine/subjects/program/standard.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>
#include <sstream>

#include "harness/support/text.h"

namespace misstep::engine::program {
namespace {

using checker::CleanRun;

/// One to compare with, one to strike, and one to show that the run went on.
constexpr std::size_t kLeastEvaluations = 3;
/// From there on, each case costs a good part of the clean run.
constexpr std::int64_t kLateBatch = 256;

class Cases {
 public:
  explicit Cases(const CleanRun& loop) : end_(std::min(loop.batches, loop.sound_until.value_or(loop.batches))) {}

  /// Unless the clean run was over by then, or had lost its weights.
  void add(std::string_view kind, std::int64_t batch, std::string_view rest = "") {
    const std::string name = fmt::format("{}@{}{}", kind, batch, rest);
    if (batch >= 0 && batch < end_ && std::ranges::count(names, name) == 0) names.push_back(name);
  }

  std::vector<std::string> names{kCleanCase};

 private:
  std::int64_t end_;
};

/// One rank alone is the harder case.
std::string last_rank_of(const CleanRun& loop) { return loop.ranks > 1 ? fmt::format("/rank{}", loop.ranks - 1) : ""; }

bool catches_sigterm(const CleanRun& loop) { return loop.survey.ranks[0].end.catches_sigterm.value_or(false); }

/// Without a handler, SIGTERM is one more kill.
void add_preemptions(const CleanRun& loop, Cases& cases) {
  const std::int64_t first = loop.saves.empty() ? loop.steady : loop.saves.front() + 1;
  // The resumed run must have something left to do.
  if (first + 2 * loop.window + 1 >= loop.batches && catches_sigterm(loop)) return cases.add("preempt", loop.steady);
  if (!loop.saves.empty() || catches_sigterm(loop)) cases.add("preempt", first);
  if (!catches_sigterm(loop)) return;
  cases.add("preempt", first + loop.window / 2);
  if (!loop.saves.empty()) cases.add("preempt:save", first);
}

void add_restarts(const CleanRun& loop, Cases& cases) {
  const std::int64_t first_save = loop.saves.empty() ? loop.batches / 2 : loop.saves.front();
  const auto early = std::ranges::upper_bound(loop.saves, first_save + 2 * kLateBatch) - loop.saves.begin();
  const std::int64_t later_save = loop.saves.empty() ? first_save : loop.saves[early / 2 - (early == 2 ? 1 : 0)];
  for (const std::int64_t save : {first_save, later_save}) {
    cases.add("restart", save + 1);
    cases.add("restart", save + 1 + (loop.window + 1) / 2);
  }
  if (loop.epoch) cases.add("restart", *loop.epoch + loop.window + 1);
  if (loop.saves.size() > 1 && loop.saves.back() > first_save) cases.add("restart:save", first_save + 1);
  // The scale must have moved before it is saved.
  if (loop.has_scaler && later_save > 0 && later_save + 1 < loop.batches) {
    cases.add("inf_grad", std::min(loop.steady, later_save - 1), fmt::format("+restart@{}", later_save + 1));
  }
}

/// From the second evaluation on, as the first is the best so far whatever it gives.
void add_metrics(const CleanRun& loop, Cases& cases) {
  const std::vector<history::Metric>& metrics = loop.evaluations.metrics;
  // One that is scored outside PyTorch has no value, and cannot be struck.
  if (metrics.size() < kLeastEvaluations || std::isnan(metrics[1].value)) return;
  if (metrics[1].has_loss) cases.add("nan_metric", metrics[1].batch, "-");
  cases.add("flat_metric", metrics[1].batch, "-");
  // Ranks that evaluate the same data never disagree.
  if (loop.evaluations.differ_by_rank)
    cases.add("flat_metric", metrics[1].batch, fmt::format("-/rank{}", loop.ranks - 1));
}

/// Around the first epoch's end, evaluation and save, and just before a save that takes the place of an earlier one.
void add_moments(const CleanRun& loop, const std::string& one_rank, Cases& cases) {
  if (loop.epoch && *loop.epoch != loop.window) {
    for (const char* kind : {"nan_loss", "nan_grad"}) cases.add(kind, *loop.epoch - 1, one_rank);
  }
  const auto& metrics = loop.evaluations.metrics;
  for (const std::int64_t last : {metrics.empty() ? -1 : metrics[0].batch, loop.saves.empty() ? -1 : loop.saves[0]}) {
    if (last < 0) continue;
    cases.add("nan_loss", last, one_rank);
    if (last < kLateBatch) cases.add("nan_loss", last + 1, one_rank);
  }
  const auto& saves = loop.evaluations.saves;
  const auto save = std::ranges::find_if(saves, [](const history::Checkpoint& any) { return any.weights->displaces; });
  if (save != saves.end()) cases.add("nan_grad", save->weights->batch);
}

Fault fault_of(const std::string& text, const Place& place) {
  static const std::regex kForm(R"((\w+)(?::(\w+))?@(\d{1,9})(-(\d{1,9})?)?(?:/rank(\d{1,2}))?)");
  std::smatch parts;
  if (text.size() > 80 || !std::regex_match(text, parts, kForm)) {
    throw InputError(place, "expected `clean`, or KIND[:OPTION]@BATCH[-[LAST]][/rankN]",
                     "for example: nan_loss@5, nan_grad@4-/rank1, alloc_failure:backward@7");
  }
  const auto kind = from_name<FaultKind>(parts.str(1));
  if (!kind || kind == FaultKind::memory_limit) {
    throw InputError(
        place,
        kind ? "a memory_limit needs a scenario file, for its size" : "unknown fault kind " + in_quotes(parts.str(1)),
        kind ? "" : suggest(parts.str(1), strings_of(kNames<FaultKind>)));
  }
  Fault fault{.kind = *kind, .batch = {.from = std::stoll(parts.str(3))}};
  if (!parts[4].matched) fault.batch = {{fault.batch.from}};
  if (parts[5].matched) fault.batch.to = std::stoll(parts.str(5));
  if (fault.batch.to.value_or(fault.batch.from) < fault.batch.from)
    throw InputError(place, "its last batch is before its first");
  if (parts[6].matched) fault.rank = {{std::stoll(parts.str(6))}};
  const auto choose = [&]<typename Enum>(FaultKind owner, Enum& value) {
    const auto named = fault.kind == owner ? from_name<Enum>(parts.str(2)) : std::nullopt;
    value = named.value_or(value);
    return named.has_value();
  };
  fault.lasting = fault.kind == FaultKind::grad_overflow && parts.str(2) == "lasting";
  if (parts[2].matched && !fault.lasting && !choose(FaultKind::alloc_failure, fault.phase) &&
      !choose(FaultKind::restart, fault.during) && !choose(FaultKind::preempt, fault.during) &&
      !choose(FaultKind::rank_drift, fault.what) && !choose(FaultKind::degenerate_batch, fault.how)) {
    throw InputError(place, fmt::format("{} has no option {}", parts.str(1), in_quotes(parts.str(2))));
  }
  return fault;
}

}  // namespace

std::vector<std::string> standard_cases(const CleanRun& loop, bool can_resume) {
  Cases cases(loop);
  if (loop.main().updates == 0) return cases.names;
  const std::int64_t first = loop.sound_until && loop.steady + loop.window >= *loop.sound_until ? 0 : loop.steady;
  const std::int64_t last = first + loop.window - 1;
  // With several optimizers, successive batches strike them in turn.
  std::set<std::int64_t> places{first, first + (loop.window - 1) / 2, last};
  if (loop.optimizers.size() > 1) places.insert(first + 1);
  const std::string one = last_rank_of(loop);
  for (const char* kind : {"nan_loss", "inf_loss", "nan_activation", "grad_overflow", "nan_grad", "inf_grad"}) {
    for (const std::int64_t batch : places) cases.add(kind, batch, one);
  }
  // As a real overflow does, it comes again until the scale has backed off.
  if (loop.has_scaler) cases.add("grad_overflow:lasting", first, one);
  cases.add("nan_loss", 0, one);
  add_moments(loop, one, cases);
  for (const char* kind : {"nan_loss", "nan_activation", "nan_grad"}) {
    if (loop.ranks > 1) cases.add(kind, last, "/rank0");
    if (loop.ranks > 1) cases.add(kind, last);
  }
  for (const char* kind : {"nan_loss", "nan_grad"}) cases.add(kind, first, fmt::format("-{}", last + loop.window));
  for (const char* kind : {"nan_loss", "inf_loss", "nan_grad"}) cases.add(kind, first, "-");
  if (loop.ranks > 1) cases.add("nan_loss", first, "-" + one);
  cases.add("alloc_failure", last, one);
  // No DDP module can go on from a backward pass that failed halfway.
  if (loop.ranks == 1 || loop.survey.sharded) cases.add("alloc_failure:backward", last);
  if (loop.ranks == 1) cases.add("alloc_failure", first, "-");
  cases.add("loss_spike", last, one);
  add_metrics(loop, cases);
  // A loop may save only when it is told to leave.
  if (can_resume && (!loop.saves.empty() || !catches_sigterm(loop))) add_restarts(loop, cases);
  if (can_resume) add_preemptions(loop, cases);
  return cases.names;
}

std::vector<std::string> shortened_cases(const CleanRun& loop, bool can_resume) {
  Cases cases(loop);
  add_moments(loop, last_rank_of(loop), cases);
  add_metrics(loop, cases);
  if (can_resume) add_restarts(loop, cases);
  if (can_resume) add_preemptions(loop, cases);
  for (std::string& name : cases.names) name += kShortened;
  return cases.names;
}

std::vector<std::string> resharded_cases(const CleanRun& loop) {
  Cases cases(loop);
  if (!loop.saves.empty()) cases.add("restart", loop.saves.front() + 1, kResharded);
  return {cases.names.begin() + 1, cases.names.end()};
}

std::vector<Fault> faults_of_case(std::string name, const std::string& place) {
  if (name.ends_with(kShortened)) name.resize(name.size() - kShortened.size());
  if (name.ends_with(kResharded)) name.resize(name.size() - kResharded.size());
  std::vector<Fault> faults;
  if (name == kCleanCase) return faults;
  std::istringstream parts(name + "+");
  for (std::string part; std::getline(parts, part, '+');) faults.push_back(fault_of(part, {place}));
  return faults;
}

}  // namespace misstep::engine::program
