#include "harness/explore/coverage.h"

#include <set>

namespace misstep::explore {
namespace {

void add_edges_of(std::int64_t batch, const Span& window, std::set<Edge>& edges) {
  if (batch == window.first) edges.insert(Edge::window_first);
  if (batch == window.last) edges.insert(Edge::window_last);
  if (batch > window.first && batch < window.last) edges.insert(Edge::window_inside);
  if (window.tail) edges.insert(Edge::tail);
  if (window.later_epoch) edges.insert(Edge::later_epoch);
  if (window.grows) edges.insert(Edge::growth_step);
}

}  // namespace

void Coverage::add(const Case& point, const RunLayout& layout, const Result& result) {
  std::set<FaultKind> fired;
  std::set<Edge> met;
  std::set<std::size_t> struck_windows;
  for (std::size_t i = 0; i < result.faults.size(); ++i) {
    if (result.faults[i].fired == 0) continue;
    const Fault& fault = point.faults[i];
    fired.insert(fault.kind);
    met.insert(point.edges.begin(), point.edges.end());
    if (layout.ranks > 1 && fault.rank.listed.size() == 1) met.insert(Edge::one_rank);
    std::set<std::size_t> windows;
    for (const std::int64_t batch : layout.batches_in(fault.batch)) {
      // A fault that strikes before its batch may end the run there.
      if (!windows.empty() && batch >= result.batches_run) break;
      const std::size_t window = layout.window_of(batch);
      windows.insert(window);
      add_edges_of(batch, layout.windows[window], met);
    }
    struck_windows.merge(windows);
    if (!windows.empty()) met.insert(Edge::two_at_once);
  }
  for (const FaultKind kind : fired) ++faults[static_cast<std::size_t>(kind)];
  for (const Edge edge : met) ++edges[static_cast<std::size_t>(edge)];
  for (const PropertyResult& property : result.properties)
    properties[property.name] += property.verdict == Verdict::held || property.verdict == Verdict::violated ? 1 : 0;
  for (const Setting& setting : point.settings) ++settings[setting.path][setting.json];
}

}  // namespace misstep::explore
