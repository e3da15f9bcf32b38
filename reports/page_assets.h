#pragma once

#include <string_view>

namespace misstep::reports {

/// The files under reports/page/, as they were when the build was configured.
std::string_view page_style();
std::string_view page_script();

}  // namespace misstep::reports
