#pragma once

// What a pass rests on, and what it leaves out.

#include <string>
#include <vector>

#include "harness/checker/policy/clean_run.h"
#include "reports/report.h"

namespace misstep::reports {

/// Such as "40 windows".
std::string evidence_text(const PropertyResult& property);

/// The properties that held, each with its count. Of a report: those that no case violated, over all cases.
std::vector<PropertyResult> evidence_of(const Result& result);
std::vector<PropertyResult> evidence_of(const Report& report);

std::vector<std::string> not_tested_in(const Result& result);
/// By any of a program's cases.
std::vector<std::string> not_tested_in(const Report& report, const checker::CleanRun& clean);

/// The lines "held:" and "not tested:".
std::string tell_coverage(const std::vector<PropertyResult>& held, const std::vector<std::string>& not_tested);

}  // namespace misstep::reports
