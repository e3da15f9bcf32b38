#pragma once

// Where a framework owns the loop, "clear the gradient and do not step" is nothing that its user can do. These say how
// the same is done there. tests/harness/protect/test_framework_fixes.py applies each, and sees its finding go.

#include <span>
#include <string_view>

#include "harness/checker/result.h"

namespace misstep::checker {

struct Fix {
  enum class When { always, with_scaler, after_nan };

  std::string_view property;
  std::string_view cause;
  std::string_view text;
  std::string_view code;
  When when = When::always;
};

// Of two for one cause, the first that holds is taken.
std::span<const Fix> accelerate_fixes();
std::span<const Fix> lightning_fixes();
std::span<const Fix> speechbrain_fixes();
std::span<const Fix> transformers_fixes();

/// `framework` is as the history's header names it. A cause in the user's own lines keeps its plain advice.
void adapt_fixes(std::string_view framework, bool has_scaler, Result& result);

}  // namespace misstep::checker
