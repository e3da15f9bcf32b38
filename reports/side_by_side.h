#pragma once

// A comparison as tables and sentences, which the terminal, the step summary and the page all show.

#include <string>
#include <string_view>
#include <vector>

#include "reports/report.h"

namespace misstep::reports {

/// The first row holds the headings, and the first column says what each row is. Cells are raw text.
using Table = std::vector<std::vector<std::string>>;

Table results_table(const Report& report, const compare::Comparison& comparison);
/// Only the headings if no setting differs.
Table settings_table(const compare::Comparison& comparison);
/// A row for each of the report's comparisons, which all have the same labels, and a few words for each run.
Table grid_table(const Report& report);

/// Such as "lightning parts from safe in window 2: ...".
std::string describe_pair(const compare::Comparison& comparison, std::size_t pair);
/// Empty if it was not traced.
std::string describe_trace(const compare::Pair& pair);

/// Such as "the runs differ".
std::string_view verdict_title(const Report& report);

/// All that `compare` prints once the runs are over.
std::string side_by_side(const Report& report);

/// The value of the JSON report's key "comparisons".
std::string comparisons_json(const Report& report);

}  // namespace misstep::reports
