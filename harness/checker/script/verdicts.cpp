#include "harness/checker/script/verdicts.h"

#include <algorithm>

#include "harness/checker/checker.h"

namespace misstep::checker::script {

void Verdicts::add(Finding finding) {
  exercised(finding.property);
  const auto earlier = std::ranges::find_if(findings_, [&](const Finding& other) {
    return other.property == finding.property && other.cause == finding.cause && other.severity == finding.severity;
  });
  if (earlier == findings_.end()) {
    findings_.push_back(std::move(finding));
  } else if (earlier->where.batch != finding.where.batch && earlier->where.rank == finding.where.rank) {
    ++earlier->occurrences;
  }
}

void Verdicts::report(Result& result) const {
  for (const std::string& name : property_names()) {
    const bool violated = std::ranges::any_of(findings_, [&](const Finding& finding) {
      return finding.property == name && finding.severity == Severity::error;
    });
    const auto doubt = doubts_.find(name);
    const Verdict verdict = violated                    ? Verdict::violated
                            : doubt != doubts_.end()    ? Verdict::inconclusive
                            : exercised_.contains(name) ? Verdict::held
                                                        : Verdict::not_exercised;
    result.properties.push_back({name, verdict, verdict == Verdict::inconclusive ? doubt->second : ""});
  }
  result.findings = findings_;
  std::ranges::stable_sort(result.findings, {}, &Finding::severity);
}

}  // namespace misstep::checker::script
