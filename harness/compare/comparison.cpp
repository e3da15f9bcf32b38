#include "harness/compare/comparison.h"

#include <algorithm>
#include <utility>

#include "harness/compare/agreement.h"
#include "harness/compare/settings.h"
#include "harness/compare/updates.h"

namespace misstep::compare {
namespace {

Totals totals_of(const Subject& subject) {
  const WindowLog& windows = subject.result.windows;
  Totals totals{subject.label, subject.entry, windows.applied(), windows.size() - windows.applied()};
  for (const WindowRow& window : distinct_rows(subject)) {
    double loss = 0;
    double units = 0;
    for (const BatchResult& batch : window.batches) {
      // A batch without labels has no weight, and nothing to lose.
      const bool lost = !window.applied || (batch.weight == 0 && batch.units > 0);
      (lost ? totals.samples_lost : totals.samples_used) += batch.samples;
      if (!batch.loss || batch.units == 0 || (lost && window.applied)) continue;
      loss += *batch.loss * static_cast<double>(batch.units);
      units += static_cast<double>(batch.units);
    }
    if (units > 0) totals.final_loss = loss / units;
  }
  return totals;
}

Likeness worse(Likeness a, Likeness b) { return a == Likeness::different || b == Likeness::equivalent ? a : b; }

}  // namespace

Likeness Comparison::verdict() const {
  Likeness all = Likeness::equivalent;
  for (const Pair& pair : pairs) all = worse(all, pair.verdict);
  return all;
}

Likeness verdict_of(std::span<const Comparison> comparisons) {
  Likeness all = comparisons.empty() ? Likeness::inconclusive : Likeness::equivalent;
  for (const Comparison& comparison : comparisons) all = worse(all, comparison.verdict());
  return all;
}

Comparison compare(std::string name, std::span<const Subject> subjects) {
  Comparison comparison{.name = std::move(name), .settings = differing_settings(subjects)};
  for (const Subject& subject : subjects) comparison.runs.push_back(totals_of(subject));
  for (const Subject& other : subjects.subspan(1)) comparison.pairs.push_back(judge_pair(subjects.front(), other));
  return comparison;
}

}  // namespace misstep::compare
