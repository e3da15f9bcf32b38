#include "harness/checker/fixes/fixes.h"

#include <algorithm>

#include "harness/support/text.h"

namespace misstep::checker {
namespace {

std::span<const Fix> fixes_of(std::string_view framework) {
  if (framework == "accelerate") return accelerate_fixes();
  if (framework == "lightning") return lightning_fixes();
  if (framework == "speechbrain") return speechbrain_fixes();
  if (framework == "transformers") return transformers_fixes();
  return {};
}

}  // namespace

void adapt_fixes(std::string_view framework, bool has_scaler, Result& result) {
  const std::span<const Fix> fixes = fixes_of(framework);
  for (Finding& finding : result.findings) {
    const auto fix = std::ranges::find_if(fixes, [&](const Fix& each) {
      return each.property == finding.property && each.cause == finding.cause &&
             (each.when != Fix::When::with_scaler || has_scaler) &&
             (each.when != Fix::When::after_nan || result.first_nonfinite);
    });
    if (fix == fixes.end()) continue;
    finding.fix = fix->text;
    finding.fix_code = trim(fix->code);
  }
}

}  // namespace misstep::checker
