#include <fmt/format.h>

#include <algorithm>

#include "reports/cases.h"
#include "reports/markdown.h"
#include "reports/report.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::reports {
namespace {

std::string test_case(const Case& test) {
  const std::string text = markup_text(test.story, /*keep_newlines=*/true);
  const std::string message = markup_text(test.message);
  // JUnit has no "inconclusive". As a skip it would look green, so it is an error of its own type.
  const char* element = test.status == Status::failed ? "failure" : "error";
  const std::string body = test.status == Status::passed    ? fmt::format("<system-out>{}</system-out>", text)
                           : test.status == Status::skipped ? fmt::format("<skipped message=\"{}\"/>", message)
                                                            : fmt::format(R"(<{0} type="{1}" message="{2}">{3}</{0}>)",
                                                                          element, name_of(test.status), message, text);
  return fmt::format("    <testcase classname=\"misstep\" name=\"{}\" time=\"{:.3f}\">\n      {}\n    </testcase>\n",
                     markup_text(test.name), test.seconds, body);
}

}  // namespace

void write_junit(const Report& report, const std::filesystem::path& path) {
  const std::vector<Case> cases = cases_of(report);
  const auto count = [&](Status status) { return std::ranges::count(cases, status, &Case::status); };
  const std::string totals =
      fmt::format(R"(name="misstep" tests="{}" failures="{}" errors="{}" time="{:.3f}")", cases.size(),
                  count(Status::failed), count(Status::error) + count(Status::inconclusive), report.seconds);
  AtomicFile file(path);
  file.write(
      fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0} skipped=\"{1}\">\n",
                  totals, count(Status::skipped)));
  for (const Case& test : cases) file.write(test_case(test));
  file.write("  </testsuite>\n</testsuites>\n");
  file.commit();
}

}  // namespace misstep::reports
