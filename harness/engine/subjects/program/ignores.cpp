#include "harness/engine/subjects/program/ignores.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <regex>
#include <sstream>

#include "harness/checker/checker.h"
#include "harness/support/secrets.h"
#include "harness/support/text.h"

namespace misstep::engine::program {
namespace {

constexpr std::size_t kLongestLine = 2000;

/// The line that `source` names, and those above it for as long as they are comments.
std::vector<std::string> lines_at(const std::filesystem::path& directory, const std::string& source) {
  const std::size_t colon = source.rfind(':');
  int number = 0;
  if (colon != std::string::npos) std::from_chars(source.data() + colon + 1, source.data() + source.size(), number);
  std::ifstream file(directory / source.substr(0, colon));
  std::vector<std::string> lines;
  for (std::string line; number-- > 0 && std::getline(file, line);) {
    if (number > 0 && !trim(line).starts_with('#')) {
      lines.clear();
    } else {
      lines.push_back(line.substr(0, kLongestLine));
    }
  }
  return lines;
}

}  // namespace

bool find_ignores(const std::filesystem::path& directory, Result& result, std::vector<history::Ignore>& ignores) {
  static const std::regex kComment(R"(#\s*misstep:\s*ignore\b\s*(?:\[([^\]]*)\])?[\s:-]*(.*))", std::regex::icase);
  const std::vector<std::string> known = checker::property_names();
  const std::size_t before = ignores.size();
  for (const Finding& finding : result.findings) {
    for (const std::string& line : lines_at(directory, finding.source)) {
      std::smatch parts;
      if (!std::regex_search(line, parts, kComment)) continue;
      const auto refuse = [&](const std::string& why) {
        const std::string note = fmt::format("the comment at {} ignores nothing: {}", finding.source, why);
        if (std::ranges::count(result.notes, note) == 0) result.notes.push_back(note);
      };
      const std::string reason = hide_secrets(trim(parts.str(2)));
      if (reason.empty() || parts.length(1) == 0) {
        refuse(fmt::format("it needs a property and a reason, as in `# misstep: ignore[{}] why`", finding.property));
        continue;
      }
      std::istringstream names(parts.str(1));
      for (std::string name; std::getline(names, name, ',');) {
        const history::Ignore ignore{finding.source, folded(name), reason};
        if (std::ranges::count(known, ignore.property) == 0)
          refuse(
              fmt::format("there is no property {}; {}", in_quotes(ignore.property), suggest(ignore.property, known)));
        if (ignore.property == finding.property && std::ranges::count(ignores, ignore) == 0) ignores.push_back(ignore);
      }
    }
  }
  return ignores.size() > before;
}

}  // namespace misstep::engine::program
