#include "harness/explore/shrink.h"

#include <rapidcheck.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "harness/engine/interrupt.h"
#include "harness/explore/scenario_text.h"

namespace misstep::explore {
namespace {

using Cases = std::vector<Case>;
using Batches = std::vector<std::int64_t>;

/// A fault may only stand in for a shape: a dropped batch makes a window uneven, as a short one does.
constexpr std::size_t kShapesWithoutFaults = 16;
/// A longer list is cut from its ends only.
constexpr std::size_t kLongestListToThin = 24;

struct OutOfRuns {};

std::vector<std::int64_t> steps_towards(std::int64_t value, std::int64_t target) {
  std::vector<std::int64_t> steps;
  if (value > target)
    rc::seq::forEach(rc::shrink::towards(value, target), [&](std::int64_t step) { steps.push_back(step); });
  return steps;
}

Cases with_fewer_faults(const Case& point, const RunLayout& layout) {
  Cases smaller;
  rc::seq::forEach(rc::shrink::removeChunks(point.faults),
                   [&](std::vector<Fault> faults) { smaller.emplace_back(point).faults = std::move(faults); });
  // Two faults that do the same harm are one fault on the batches of both.
  for (std::ptrdiff_t kept = 0; kept < std::ssize(point.faults); ++kept) {
    for (std::ptrdiff_t lost = 0; lost < std::ssize(point.faults); ++lost) {
      Batches both;
      std::ranges::set_union(layout.batches_in(point.faults[kept].batch), layout.batches_in(point.faults[lost].batch),
                             std::back_inserter(both));
      if (kept == lost || both.empty()) continue;
      std::vector<Fault>& faults = smaller.emplace_back(point).faults;
      faults[kept].batch = selection_of(both);
      faults.erase(faults.begin() + lost);
    }
  }
  return smaller;
}

std::vector<Batches> fewer_or_earlier(const Batches& batches, const RunLayout& layout) {
  std::vector<Batches> smaller;
  for (const std::int64_t count : steps_towards(std::ssize(batches), 1))
    smaller.emplace_back(batches.begin(), batches.begin() + count);
  Batches one_a_window;
  std::ranges::unique_copy(batches, std::back_inserter(one_a_window), {},
                           [&](std::int64_t batch) { return layout.window_of(batch); });
  if (one_a_window != batches) smaller.push_back(one_a_window);
  for (std::size_t i = 0; i + 1 < batches.size() && (i == 0 || batches.size() <= kLongestListToThin); ++i)
    std::erase(smaller.emplace_back(batches), batches[i]);
  for (const std::int64_t first : batches.empty() ? Batches{} : steps_towards(batches.front(), 0)) {
    for (std::int64_t& batch : smaller.emplace_back(batches)) batch -= batches.front() - first;
  }
  return smaller;
}

Cases with_simpler_fault(const Case& point, const RunLayout& layout, std::size_t index) {
  const Fault& fault = point.faults[index];
  Cases smaller;
  // A limit has no default, and a stall's would only take longer.
  const Fault plain{.kind = fault.kind,
                    .batch = fault.batch,
                    .rank = fault.rank,
                    .bytes = fault.bytes,
                    .of_peak = fault.of_peak,
                    .seconds = fault.seconds};
  smaller.emplace_back(point).faults[index] = plain;
  for (Batches& batches : fewer_or_earlier(layout.batches_in(fault.batch), layout))
    smaller.emplace_back(point).faults[index].batch = selection_of(std::move(batches));
  return smaller;
}

class Shrinker {
 public:
  Shrinker(const Space& space, const Generator& generator, Shrunk start, int budget, const FailuresOf& failures_of)
      : space_(space), generator_(generator), best_(std::move(start)), budget_(budget), failures_of_(failures_of) {
    seen_.insert(key_of(best_.point));
  }

  Shrunk run() {
    try {
      // The settings that are left may let more faults go, and the other way round.
      for (std::string before; before != key_of(best_.point);) {
        before = key_of(best_.point);
        remove_faults();
        simplify_faults();
        simplify_settings();
      }
      best_.finished = true;
    } catch (const OutOfRuns&) {
      best_.finished = false;
    } catch (const engine::Interrupted&) {
      best_.finished = false;
    }
    return std::move(best_);
  }

 private:
  enum class Keep { any_failure, every_failure };

  /// A second fault may have added a failure of its own, so a fault may go as long as some first failure stays.
  void remove_faults() {
    descend(Keep::any_failure, with_fewer_faults);
    for (; shapes_tried_ < kShapesWithoutFaults && !best_.point.faults.empty(); ++shapes_tried_) {
      std::optional<Case> shape = generator_.without_faults(shapes_tried_);
      if (!shape) return;
      shape->rerun = best_.point.rerun;
      accept(*shape, Keep::every_failure);
    }
  }

  void simplify_faults() {
    for (std::size_t index = 0; index < best_.point.faults.size(); ++index) {
      descend(Keep::every_failure,
              [&](const Case& point, const RunLayout& layout) { return with_simpler_fault(point, layout, index); });
    }
  }

  void simplify_settings() {
    // From the last, as later ones were chosen to suit earlier ones.
    const std::vector<Setting> settings = best_.point.settings;
    for (auto setting = settings.rbegin(); setting != settings.rend(); ++setting) {
      descend(Keep::every_failure, [&](const Case& point, const RunLayout& layout) {
        return with_simpler_setting(point, layout, setting->path);
      });
    }
  }

  [[nodiscard]] Cases with_simpler_setting(const Case& point, const RunLayout& layout, const std::string& path) const {
    const auto found = std::ranges::find(point.settings, path, &Setting::path);
    if (found == point.settings.end()) return {};
    const std::ptrdiff_t index = found - point.settings.begin();
    Cases smaller{point};
    smaller[0].settings.erase(smaller[0].settings.begin() + index);

    std::int64_t value = 0;
    const std::string& json = found->json;
    if (std::from_chars(json.data(), json.data() + json.size(), value).ptr != json.data() + json.size()) value = 0;
    const bool is_patience = path == "trainer.patience.limit";
    for (const std::int64_t lower : steps_towards(value, is_patience ? 0 : 1))
      smaller.emplace_back(point).settings[index].json = json_of(lower);
    // A burst that is just within the limit must shrink with it.
    for (std::size_t i = 0; is_patience && value > 0 && i < point.faults.size(); ++i) {
      const Batches batches = layout.batches_in(point.faults[i].batch);
      if (batches.size() < 2) continue;
      Case& both = smaller.emplace_back(point);
      both.settings[index].json = json_of(value - 1);
      both.faults[i].batch = selection_of({batches.begin() + 1, batches.end()});
    }

    for (Case& candidate : smaller) {
      const auto reshaped = generator_.layout_of(candidate);
      for (Fault& fault : candidate.faults) fault = reshaped ? moved(fault, layout, *reshaped) : fault;
    }
    return smaller;
  }

  /// Follows RapidCheck's tree of ever smaller cases down to one that has no failing child.
  void descend(Keep keep, const std::function<Cases(const Case&, const RunLayout&)>& smaller) {
    const auto children = [&](const Case& point) {
      const auto layout = generator_.layout_of(point);
      return rc::seq::fromContainer(layout ? smaller(point, *layout) : Cases{});
    };
    rc::shrinkable::findLocalMin(rc::shrinkable::shrinkRecur(best_.point, children),
                                 [&](const Case& candidate) { return accept(candidate, keep); });
  }

  bool accept(const Case& candidate, Keep keep) {
    if (!seen_.insert(key_of(candidate)).second || !space_.scenario_of(candidate)) return false;
    // A plan that no loop could answer would fail for a reason of its own.
    const auto layout = generator_.layout_of(candidate);
    if (!layout || (!layout->admits(candidate.faults) && layout->admits(best_.point.faults))) return false;
    if (best_.runs == budget_ || engine::interrupted()) throw OutOfRuns{};
    ++best_.runs;
    const std::vector<std::string> failed = failures_of_(candidate);
    std::vector<std::string> left = best_.failures;
    const auto lost =
        std::erase_if(left, [&](const std::string& name) { return std::ranges::count(failed, name) == 0; });
    if (left.empty() || (lost > 0 && keep == Keep::every_failure)) return false;
    best_.point = candidate;
    best_.failures = std::move(left);
    return true;
  }

  [[nodiscard]] std::string key_of(const Case& point) const { return text_of(space_.document_of(point)); }

  const Space& space_;
  const Generator& generator_;
  Shrunk best_;
  int budget_;
  const FailuresOf& failures_of_;
  std::set<std::string> seen_;
  std::size_t shapes_tried_ = 0;
};

}  // namespace

Shrunk shrink(const Space& space, const Generator& generator, Shrunk start, int budget, const FailuresOf& failures_of) {
  return Shrinker(space, generator, std::move(start), budget, failures_of).run();
}

}  // namespace misstep::explore
