#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/support/text.h"
#include "reports/report.h"
#include "reports/terminal.h"
#include "trainer/atomic_file.h"

namespace misstep::reports {
namespace {

std::string escaped(std::string_view text, bool keep_newlines = false) {
  std::string xml;
  for (const char c : printable(text, keep_newlines)) {
    xml += c == '&' ? "&amp;" : c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '"' ? "&quot;" : std::string(1, c);
  }
  return xml;
}

std::string test_case(const Entry& entry) {
  const Result& result = entry.result;
  const std::string text = escaped(story(entry, Style{}), /*keep_newlines=*/true);
  const std::string message = escaped(fmt::format("{}", fmt::join(result.problems, "; ")));
  // JUnit has no "inconclusive". As a skip it would look green, so it is an error of its own type.
  const char* element = result.status == Status::failed ? "failure" : "error";
  const std::string body =
      result.status == Status::passed ? fmt::format("<system-out>{}</system-out>", text)
      : result.status == Status::skipped
          ? fmt::format("<skipped message=\"{}\"/>", message)
          : fmt::format(R"(<{0} type="{1}" message="{2}">{3}</{0}>)", element, name_of(result.status), message, text);
  return fmt::format("    <testcase classname=\"misstep\" name=\"{}\" time=\"{:.3f}\">\n      {}\n    </testcase>\n",
                     escaped(result.name), entry.seconds, body);
}

}  // namespace

void write_junit(const Report& report, const std::filesystem::path& path) {
  const std::int64_t unfinished = std::ssize(report.unfinished);
  const std::string totals =
      fmt::format(R"(name="misstep" tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}")",
                  std::ssize(report.entries) + unfinished, report.count(Status::failed),
                  report.count(Status::error) + report.count(Status::inconclusive) + unfinished,
                  report.count(Status::skipped), report.seconds);
  AtomicFile file(path);
  file.write(fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0}>\n", totals));
  for (const Entry& entry : report.entries) file.write(test_case(entry));
  for (const std::string& name : report.unfinished) {
    file.write(test_case({.result = {.name = name, .status = Status::inconclusive, .problems = {"interrupted"}}}));
  }
  file.write("  </testsuite>\n</testsuites>\n");
  file.commit();
}

}  // namespace misstep::reports
