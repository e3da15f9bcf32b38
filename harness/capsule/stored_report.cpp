#include "harness/capsule/stored_report.h"

#include <algorithm>
#include <array>

#include "harness/capsule/json_input.h"
#include "harness/checker/checker.h"
#include "harness/support/text.h"

namespace misstep::capsule {
namespace {

/// A report is parsed whole, so a larger file would exhaust the memory before it could be refused.
constexpr std::uintmax_t kMaxReportBytes = 1 << 30;

Finding stored_finding(const Json& json) {
  return {.property = get<std::string>(json, "property").value_or(""),
          .severity = get<Severity>(json, "severity").value_or(Severity::error),
          .message = get<std::string>(json, "message").value_or(""),
          .where = {get<int>(json, "rank"), get<std::int64_t>(json, "window"), get<std::int64_t>(json, "batch")},
          .occurrences = get<std::int64_t>(json, "occurrences").value_or(1),
          .cause = get<std::string>(json, "cause").value_or(""),
          .source = get<std::string>(json, "source").value_or(""),
          .fix = get<std::string>(json, "fix").value_or(""),
          .library = get<std::string>(json, "library").value_or(""),
          .fix_code = get<std::string>(json, "fix_code").value_or(""),
          .protect = get<Protection>(json, "protect")};
}

WindowRow stored_window(const Json& json) {
  WindowRow window;
  window.index = get<std::int64_t>(json, "index").value_or(0);
  window.applied = get<bool>(json, "applied").value_or(false);
  window.scale = get<double>(json, "scale").value_or(1);
  window.lr = get<double>(json, "lr");
  window.gradient_norm = get<double>(json, "gradient_norm");
  window.peak_bytes = get<std::int64_t>(json, "peak_bytes").value_or(0);
  for (const Json& stored : member(json, "batches")) {
    BatchResult& batch = window.batches.emplace_back();
    batch.rank = get<int>(stored, "rank").value_or(0);
    batch.state = get<BatchState>(stored, "state").value_or(BatchState::ok);
    batch.batch = get<std::int64_t>(stored, "batch").value_or(0);
    batch.units = get<std::int64_t>(stored, "units").value_or(0);
    batch.samples = get<std::int64_t>(stored, "samples").value_or(0);
    batch.weight = get<double>(stored, "weight");
    batch.loss = get<double>(stored, "loss");
    for (const FaultKind kind : get_list<FaultKind>(stored, "faults")) batch.add_fault(kind);
  }
  return window;
}

FirstNonFinite stored_first(const Json& json) {
  return {.rank = get<int>(json, "rank").value_or(0),
          .batch = get<std::int64_t>(json, "batch").value_or(0),
          .phase = get<Phase>(json, "phase").value_or(Phase::forward),
          .module = get<std::string>(json, "module"),
          .injected = get<bool>(json, "injected").value_or(false),
          .op = get<std::string>(json, "op"),
          .source = get<std::string>(json, "source")};
}

StoredRun stored_run(const Json& json, Status status) {
  StoredRun run{.seconds = get<double>(json, "seconds").value_or(0),
                .replay = get<std::string>(json, "replay").value_or("")};
  run.scenario.name = get<std::string>(json, "name").value_or("");
  run.scenario.about = get<std::string>(json, "about").value_or("");
  run.scenario.tags = get_list<std::string>(json, "tags");

  Result& result = run.result = checker::not_run(run.scenario, status, "");
  result.problems = get_list<std::string>(json, "problems");
  result.outcome = get<Outcome>(json, "outcome");
  result.reason = get<std::string>(json, "reason").value_or("");
  for (PropertyResult& property : result.properties) {
    property.verdict = get<Verdict>(member(json, "properties"), property.name).value_or(Verdict::not_exercised);
    property.evidence = get<std::int64_t>(member(json, "evidence"), property.name).value_or(0);
  }
  result.not_tested = get_list<std::string>(json, "not_tested");
  if (const Json& policy = member(json, "policy"); policy.is_object()) run.policy = policy.dump();
  for (const Json& finding : member(json, "findings")) result.findings.push_back(stored_finding(finding));
  for (const Json& fault : member(json, "faults")) {
    const auto kind = get<FaultKind>(fault, "kind");
    if (kind) result.faults.push_back({*kind, get<std::int64_t>(fault, "fired").value_or(0)});
  }
  for (const Json& stored : member(json, "windows")) {
    const WindowRow window = stored_window(stored);
    for (const BatchResult& batch : window.batches) {
      if (batch.rank == run.scenario.trainer.ranks) ++run.scenario.trainer.ranks;
    }
    result.windows.add(window);
  }
  if (const Json& first = member(json, "first_nonfinite"); first.is_object())
    result.first_nonfinite = stored_first(first);
  result.batches_run = get<std::int64_t>(json, "batches_run").value_or(0);
  result.peak_bytes = get<std::int64_t>(json, "peak_bytes").value_or(0);
  result.host_syncs = get<std::int64_t>(json, "host_syncs").value_or(0);
  result.checkpoints_saved = get<std::int64_t>(json, "checkpoints_saved").value_or(0);
  result.checkpoints_refused = get<std::int64_t>(json, "checkpoints_refused").value_or(0);
  result.final_scale = get<double>(json, "final_scale");
  result.fingerprint = get<std::string>(json, "fingerprint");
  result.precision = get<Precision>(json, "precision");
  result.device = get<std::string>(json, "device");
  return run;
}

/// Undoes `shell_word`. Nothing if the line needs more of a shell than its quotes.
std::optional<std::vector<std::string>> split_words(std::string_view line) {
  constexpr std::string_view kForShells = "|&;<>()$`\"*?\n";
  std::vector<std::string> words;
  bool in_word = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    if (kForShells.find(c) != std::string_view::npos) return std::nullopt;
    if (c != ' ' && !in_word) words.emplace_back();
    in_word = c != ' ';
    if (c == '\'') {
      const std::size_t end = line.find('\'', at + 1);
      if (end == std::string_view::npos) return std::nullopt;
      words.back() += line.substr(at + 1, end - at - 1);
      at = end;
    } else if (in_word) {
      words.back() += c == '\\' && at + 1 < line.size() ? line[++at] : c;
    }
  }
  return words;
}

}  // namespace

StoredReport read_report(const std::filesystem::path& path) {
  const Place place{path.string()};
  const std::string text = read_text_file(path, place, kMaxReportBytes);
  Json report;
  try {
    report = parse_object(text);
  } catch (const std::runtime_error& error) {
    throw InputError(place, std::string("this is neither a capsule nor a whole report: it ") + error.what());
  }
  if (!member(report, "scenarios").is_array()) {
    throw InputError(place, "this is not a report: it has no list of \"scenarios\"",
                     "`misstep run FILE --report REPORT` runs a scenario and writes one");
  }
  if (get<int>(report, "format") != 1) throw InputError(place, "this misstep reads only reports of format 1");
  StoredReport stored{get<std::string>(member(report, "environment"), "torch").value_or("")};
  for (const Json& entry : member(report, "scenarios")) {
    const auto status = get<Status>(entry, "status");
    if (!status) {
      throw InputError(place, "scenarios[" + std::to_string(stored.runs.size()) + "] has no valid \"status\"");
    }
    stored.runs.push_back(stored_run(entry, *status));
  }
  return stored;
}

std::vector<std::string> replay_arguments(std::string_view command, const Place& place) {
  constexpr std::array<std::string_view, 4> kCommands{"run", "test", "check", "replay"};
  constexpr std::array<std::string_view, 6> kWriting{"--report", "--junit", "--html", "--history", "--out", "--debug"};
  auto words = split_words(command).value_or(std::vector<std::string>{});
  const auto writes = [&](const std::string& word) {
    return std::ranges::any_of(kWriting, [&](std::string_view option) { return word.starts_with(option); });
  };
  if (words.size() < 2 || words[0] != "misstep" || std::ranges::find(kCommands, words[1]) == kCommands.end() ||
      std::any_of(words.begin(), std::ranges::find(words, "--"), writes)) {
    throw InputError(place, "this is not a command that misstep puts into a report: " + in_quotes(command));
  }
  words.erase(words.begin());
  return words;
}

}  // namespace misstep::capsule
