#include "reports/timeline.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

namespace misstep::reports {
namespace {

constexpr std::int64_t kBatchesBefore = 4;
constexpr std::int64_t kBatchesAfter = 3;
constexpr int kRanksShown = 2;

struct Row {
  WindowSummary window;
  BatchResult batch;
};

/// A standing memory limit is in every batch, and would drown the faults that matter.
std::vector<std::string_view> notable_faults(const BatchResult& batch) {
  std::vector<std::string_view> names;
  const bool refused = batch.state == BatchState::out_of_memory || batch.state == BatchState::split;
  for (const FaultKind kind : batch.faults()) {
    if (kind != FaultKind::memory_limit || refused) names.push_back(name_of(kind));
  }
  return names;
}

std::vector<Row> choose_rows(const Result& result, const Location& where) {
  std::vector<Row> rows;
  result.windows.for_each([&](const WindowRow& window) {
    if (window.index > where.window) return;
    for (const BatchResult& batch : window.batches) {
      const bool near = batch.batch >= *where.batch - kBatchesBefore && batch.batch <= *where.batch + kBatchesAfter;
      if (near && (batch.rank < kRanksShown || batch.rank == where.rank || !notable_faults(batch).empty())) {
        rows.push_back({window, batch});
      }
    }
  });
  std::ranges::sort(rows, {}, [](const Row& row) { return std::tuple(row.batch.batch, row.batch.rank); });
  const auto first = std::ranges::find_if(
      rows, [&](const Row& row) { return row.window.index == where.window || !notable_faults(row.batch).empty(); });
  const std::int64_t first_batch = first != rows.end() ? first->batch.batch : 0;
  std::erase_if(rows, [&](const Row& row) { return row.batch.batch < first_batch; });
  return rows;
}

}  // namespace

std::string timeline(const Result& result, const Location& where) {
  // In the order of BatchState.
  constexpr std::array kStates{"ok", "split", "bad loss", "bad gradient", "out of memory", "no backward"};
  if (!where.window || !where.batch) return "";
  std::string text;
  std::optional<std::int64_t> window;
  const std::vector<Row> rows = choose_rows(result, where);
  const bool show_ranks = std::ranges::any_of(rows, [](const Row& row) { return row.batch.rank > 0; });
  for (const auto& [row_window, batch] : rows) {
    const std::string heading =
        row_window.index == window
            ? ""
            : fmt::format("window {}, {}", row_window.index, row_window.applied ? "applied" : "not applied");
    window = row_window.index;
    const std::vector<std::string_view> faults = notable_faults(batch);
    const bool is_here = batch.batch == where.batch && batch.rank == where.rank.value_or(batch.rank);
    std::string line = fmt::format("    {:<23} {}batch {:<4} {:<13}  weight {:<8}", heading,
                                   show_ranks ? fmt::format("rank {}  ", batch.rank) : "", batch.batch,
                                   kStates[static_cast<std::size_t>(batch.state)],
                                   batch.weight ? fmt::format("{:.4g}", *batch.weight) : "unknown");
    if (is_here) line += " <- here";
    if (!faults.empty()) line += fmt::format("{} {} injected", is_here ? ";" : " <-", fmt::join(faults, ", "));
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

}  // namespace misstep::reports
