#pragma once

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "harness/explore/draw.h"
#include "harness/explore/run_layout.h"

namespace misstep::explore {

/// Puts faults into one case, at places that lean toward the edges.
class Planner {
 public:
  Planner(const RunLayout& layout, std::size_t turn, Case& point) : layout(layout), turn_(turn), point_(point) {}

  /// Unlike a random choice, this cannot miss a variant for long.
  template <typename Value>
  [[nodiscard]] Value in_turn(std::initializer_list<Value> values) const {
    return values.begin()[turn_ % values.size()];
  }

  [[nodiscard]] std::int64_t windows() const { return std::ssize(layout.windows); }

  [[nodiscard]] std::int64_t first_resumable() const {
    return static_cast<std::int64_t>(layout.window_of(layout.resumes_from.value_or(0)));
  }

  /// A window that satisfies `is_wanted`, or -1.
  [[nodiscard]] std::int64_t window_where(bool Span::* is_wanted) const {
    std::vector<std::int64_t> wanted;
    for (std::int64_t window = 0; window < windows(); ++window) {
      if (layout.windows[window].*is_wanted) wanted.push_back(window);
    }
    return wanted.empty() ? -1 : element_of(wanted);
  }

  /// Mostly one with windows after it, where what a fault left behind shows.
  [[nodiscard]] std::int64_t any_window() const {
    if (const std::int64_t tail = window_where(&Span::tail); tail >= 0 && percent(kTailPercent)) return tail;
    return between(
        0, percent(kEarlyPercent) ? std::max<std::int64_t>(0, windows() - 1 - kWindowsAfterFault) : windows() - 1);
  }

  [[nodiscard]] std::int64_t batch_in(std::int64_t window) const {
    const Span& span = layout.windows[std::min(window, windows() - 1)];
    return one_of({span.first, span.last, between(span.first, span.last)});
  }

  /// A batch in each of `count` windows in a row, or that many batches if it is they that the patience counts.
  [[nodiscard]] std::vector<std::int64_t> streak(std::int64_t first_window, std::int64_t count) const {
    std::vector<std::int64_t> batches;
    for (std::int64_t i = 0; i < count && first_window < windows(); ++i) {
      const std::int64_t batch = layout.windows[first_window].first + i;
      if (layout.patience_counts_losses ? batch > layout.windows.back().last : first_window + i >= windows()) break;
      batches.push_back(layout.patience_counts_losses ? batch : batch_in(first_window + i));
    }
    return batches;
  }

  [[nodiscard]] Selection one_rank() const {
    return layout.ranks > 1 ? Selection{{between(0, layout.ranks - 1)}} : Selection{};
  }

  /// On one rank or on all. The reference lasts until the next fault is added.
  Fault& add(FaultKind kind, Selection batch) {
    return point_.faults.emplace_back(
        Fault{.kind = kind, .batch = std::move(batch), .rank = coin_flip() ? one_rank() : Selection{}});
  }
  Fault& add_in(FaultKind kind, std::int64_t window) { return add(kind, {{batch_in(window)}}); }
  Fault& add_anywhere(FaultKind kind) { return add_in(kind, any_window()); }
  Fault& add_on_one_rank(FaultKind kind) {
    Fault& fault = add_anywhere(kind);
    fault.rank = one_rank();
    return fault;
  }

  void meets(Edge edge) { point_.edges.push_back(edge); }

  const RunLayout& layout;

 private:
  /// A tail is one window among many, so it would seldom be met by chance.
  static constexpr int kTailPercent = 20;
  /// The rest may fall in the last windows, where a run's end is the edge.
  static constexpr int kEarlyPercent = 85;
  /// One window to take over what the fault left behind, and one to show whether the loop has recovered.
  static constexpr std::int64_t kWindowsAfterFault = 2;

  std::size_t turn_;
  Case& point_;
};

}  // namespace misstep::explore
