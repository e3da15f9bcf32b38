#include <algorithm>

#include "harness/support/json_writer.h"
#include "reports/cases.h"
#include "reports/coverage.h"
#include "reports/policy.h"
#include "reports/report.h"
#include "trainer/storage/atomic_file.h"

namespace misstep::reports {
namespace {

class JsonReport {
 public:
  explicit JsonReport(const std::filesystem::path& path) : file_(path) {}

  void write(const Report& report) {
    const auto ran_on_gpu = [](const Entry& entry) { return entry.result.device == "cuda"; };
    json_.object([&] {
      json_.field("format", kFormat);
      json_.field("catalogue", kCatalogue);
      json_.key("environment").object([&] {
        json_.field("misstep", report.misstep_version);
        json_.field("torch", report.torch_version.empty() ? std::nullopt : std::optional(report.torch_version));
        json_.field("device", std::ranges::any_of(report.entries, ran_on_gpu) ? DeviceKind::cuda : DeviceKind::cpu);
      });
      json_.key("summary").object([&] {
        for (const std::string_view status : kNames<Status>)
          json_.field(status, report.count(*from_name<Status>(status)));
      });
      json_.field("interrupted", !report.unfinished.empty());
      json_.field("unfinished", report.unfinished);
      json_.key("seconds").rounded(report.seconds, 4);
      for (const auto& [key, value] : report.additions) json_.key(key).raw(value);
      json_.key("scenarios").array(report.entries, [&](const Entry& entry) { json_.object([&] { write(entry); }); });
    });
    file_.write(json_.take() + '\n');
    file_.commit();
  }

 private:
  void write(const Entry& entry) {
    const Result& result = entry.result;
    json_.field("name", result.name);
    json_.field("about", entry.scenario.about);
    json_.field("tags", entry.scenario.tags);
    json_.field("status", result.status);
    json_.field("problems", result.problems);
    json_.field("outcome", result.outcome);
    json_.field("reason", result.reason.empty() ? std::nullopt : std::optional(result.reason));
    json_.key("properties").object([&] {
      for (const PropertyResult& property : result.properties) json_.field(property.name, property.verdict);
    });
    json_.key("evidence").object([&] {
      for (const PropertyResult& property : result.properties) json_.field(property.name, property.evidence);
    });
    json_.field("not_tested", not_tested_in(result));
    json_.key("policy").raw(policy_json(entry));
    write_objects("findings", result.findings);
    write_objects("faults", result.faults);
    write_objects("restarts", result.restarts);
    json_.field("batches_run", result.batches_run);
    json_.key("windows").list(
        [&] { result.windows.for_each([&](const WindowRow& window) { json_.object([&] { write(window); }); }); });
    write_object("first_nonfinite", result.first_nonfinite);
    json_.field("peak_bytes", result.peak_bytes);
    json_.field("host_syncs", result.host_syncs);
    json_.field("final_scale", result.final_scale);
    json_.field("checkpoints_saved", result.checkpoints_saved);
    json_.field("checkpoints_refused", result.checkpoints_refused);
    write_object("evaluation", result.evaluation);
    json_.field("precision", result.precision);
    json_.field("device", result.device);
    json_.field("fingerprint", result.fingerprint);
    if (entry.scenario.program) {
      json_.field("command", entry.scenario.program.command);
      json_.field("cut", result.cut);
      json_.field("redirected", result.redirected);
      json_.field("reaction", result.reaction);
      json_.field("notes", result.notes);
      json_.field("output", result.output);
    }
    json_.field("history", entry.history);
    json_.field("replay", entry.replay);
    json_.key("seconds").rounded(entry.seconds, 4);
  }

  void write(const Finding& finding) { write_finding(json_, finding); }

  void write(const Restart& restart) {
    json_.field("batch", restart.batch);
    json_.field("during", restart.during);
    json_.field("resumed_at", restart.resumed_at);
    json_.field("batches_lost", restart.batches_lost);
    json_.field("kind", restart.kind);
  }

  void write(const FaultResult& fault) {
    json_.field("kind", fault.kind);
    json_.field("fired", fault.fired);
  }

  void write(const WindowRow& window) {
    json_.field("index", window.index);
    json_.field("applied", window.applied);
    json_.field("scale", window.scale);
    json_.field("peak_bytes", window.peak_bytes);
    write_measured("lr", window.lr, 12);
    write_measured("gradient_norm", window.gradient_norm, 7);
    write_objects("batches", window.batches);
    file_.write(json_.take());
  }

  void write(const BatchResult& batch) {
    json_.field("rank", batch.rank);
    json_.field("batch", batch.batch);
    write_measured("weight", batch.weight, 7);
    json_.field("units", batch.units);
    json_.field("samples", batch.samples);
    write_measured("loss", batch.loss, 8);
    json_.field("state", batch.state);
    json_.field("faults", batch.faults());
  }

  void write(const FirstNonFinite& first) { write_first_nonfinite(json_, first); }

  void write(const history::Evaluation& evaluation) {
    json_.field("samples", evaluation.samples);
    json_.field("accuracy", evaluation.accuracy);
  }

  /// To the digits that fp32 arithmetic supports, so that a quarter reads as 0.25.
  void write_measured(std::string_view key, std::optional<double> value, int digits) {
    value ? json_.key(key).rounded(*value, digits) : json_.field(key, std::nullopt);
  }

  template <typename Item>
  void write_objects(std::string_view key, const std::vector<Item>& items) {
    json_.key(key).array(items, [&](const Item& item) { json_.object([&] { write(item); }); });
  }

  template <typename Item>
  void write_object(std::string_view key, const std::optional<Item>& item) {
    item ? json_.key(key).object([&] { write(*item); }) : json_.field(key, std::nullopt);
  }

  AtomicFile file_;
  JsonWriter json_{/*indented_depth=*/4};
};

}  // namespace

void write_finding(JsonWriter& json, const Finding& finding) {
  json.field("property", finding.property);
  json.field("severity", finding.severity);
  json.field("message", finding.message);
  json.field("rank", finding.where.rank);
  json.field("window", finding.where.window);
  json.field("batch", finding.where.batch);
  json.field("occurrences", finding.occurrences);
  json.field("cause", finding.cause);
  json.field("source", finding.source.empty() ? std::nullopt : std::optional(finding.source));
  json.field("library", finding.library.empty() ? std::nullopt : std::optional(finding.library));
  json.field("fix", fix_for(finding));
  json.field("known", finding.known);
  if (!finding.fix_code.empty()) json.field("fix_code", finding.fix_code);
  if (finding.protect) json.field("protect", finding.protect);
  if (!finding.hidden_by.empty()) json.field("hidden_by", finding.hidden_by);
}

void write_first_nonfinite(JsonWriter& json, const FirstNonFinite& first) {
  json.field("rank", first.rank);
  json.field("batch", first.batch);
  json.field("phase", first.phase);
  json.field("module", first.module);
  json.field("op", first.op);
  const auto [line, library] = split_source(first.source.value_or(""));
  json.field("source", first.source ? std::optional(line) : std::nullopt);
  json.field("library", library.empty() ? std::nullopt : std::optional(library));
  json.field("injected", first.injected);
}

void write_json(const Report& report, const std::filesystem::path& path) { JsonReport(path).write(report); }

}  // namespace misstep::reports
