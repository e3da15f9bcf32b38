#include "harness/capsule/diagnosis.h"

#include <algorithm>

#include "harness/capsule/json_input.h"
#include "harness/checker/checker.h"
#include "harness/support/json_writer.h"
#include "harness/support/secrets.h"

namespace misstep::capsule {
namespace {

constexpr std::string_view kProperty = "nan-only-when-injected";

Range range_of(const Json& json) {
  if (const auto number = get<double>(json, "value")) return {.min = number, .max = number};
  return {.type = get<std::string>(json, "dtype").value_or(""),
          .shape = get_list<std::int64_t>(json, "shape"),
          .min = get<double>(json, "min"),
          .max = get<double>(json, "max"),
          .nan = get<std::int64_t>(json, "nan").value_or(0),
          .inf = get<std::int64_t>(json, "inf").value_or(0)};
}

void write_range(JsonWriter& json, const Range& range) {
  json.object([&] {
    json.field("dtype", range.type.empty() ? std::nullopt : std::optional(range.type));
    json.field("shape", range.shape);
    json.field("min", range.min);
    json.field("max", range.max);
    json.field("nan", range.nan);
    json.field("inf", range.inf);
  });
}

}  // namespace

Diagnosis parse_diagnosis(std::string_view text, const Capsule& capsule) {
  Json answer;
  try {
    answer = parse_object(text);
  } catch (const std::runtime_error& error) {
    return {.error = std::string("the program's answer ") + error.what()};
  }
  const auto hidden = [&](const char* key) {
    const auto text = get<std::string>(answer, key);
    return text ? std::optional(hide_secrets(*text)) : std::nullopt;
  };
  Diagnosis diagnosis{.error = hidden("error"),
                      .code = hidden("code"),
                      .inherited = get<bool>(answer, "inherited").value_or(false),
                      .fed_by = get<std::string>(answer, "fed_by"),
                      .ranks_missing = get_list<std::int64_t>(answer, "ranks_missing"),
                      .spoiled_weight = get<std::string>(answer, "spoiled_weight"),
                      .samples_confirmed = get<bool>(answer, "samples_confirmed"),
                      .batch_size = get<std::int64_t>(answer, "batch_size").value_or(0),
                      .fp32_survives = get<bool>(member(answer, "survives"), "fp32"),
                      .bf16_survives = get<bool>(member(answer, "survives"), "bf16"),
                      .loss = get<double>(answer, "loss"),
                      .script_changed = get<bool>(answer, "script_changed").value_or(false),
                      .torch = get<std::string>(answer, "torch").value_or(""),
                      .device = get<std::string>(answer, "device").value_or(""),
                      .library_code = hidden("library_code"),
                      .data_indices = get_list<std::int64_t>(answer, "data_indices"),
                      .divergence = capsule.trigger == "spike" ? std::nullopt : find_divergence(capsule)};
  if (diagnosis.error || !get<bool>(answer, "reproduced").value_or(false)) return diagnosis;
  if (member(answer, "samples").is_array()) diagnosis.samples = get_list<std::int64_t>(answer, "samples");
  const int rank = get<int>(answer, "rank").value_or(capsule.rank);
  const std::int64_t batch = get<std::int64_t>(answer, "batch").value_or(capsule.batch);
  if (const auto norm = get<double>(answer, "spike")) {
    diagnosis.spike = {rank, batch, *norm};
    return diagnosis;
  }
  diagnosis.first = {.rank = rank,
                     .batch = batch,
                     .phase = get<Phase>(answer, "phase").value_or(Phase::forward),
                     .module = get<std::string>(answer, "module"),
                     .op = get<std::string>(answer, "op"),
                     .source = get<std::string>(answer, "source")};
  for (const Json& input : member(answer, "inputs")) diagnosis.inputs.push_back(range_of(input));
  if (member(answer, "output").is_object()) diagnosis.output = range_of(member(answer, "output"));
  return diagnosis;
}

std::string Diagnosis::json() const {
  JsonWriter json;
  json.object([&] {
    json.field("reproduced", first || spike);
    if (spike) json.field("spike", spike->norm);
    json.field("error", error);
    json.field("code", code);
    json.field("inherited", inherited);
    json.field("fed_by", fed_by);
    json.field("ranks_missing", ranks_missing);
    json.field("spoiled_weight", spoiled_weight);
    json.key("inputs").array(inputs, [&](const Range& range) { write_range(json, range); });
    output ? write_range(json.key("output"), *output) : json.field("output", std::nullopt);
    json.field("samples", samples);
    json.field("samples_confirmed", samples_confirmed);
    json.field("data_indices", data_indices);
    json.field("diverged", divergence.has_value());
    json.key("survives").object([&] {
      json.field("fp32", fp32_survives);
      json.field("bf16", bf16_survives);
    });
    json.field("loss", loss);
    json.field("script_changed", script_changed);
  });
  return json.take();
}

Result result_of(const Scenario& scenario, const Capsule& capsule, const Diagnosis& diagnosis) {
  if (diagnosis.error) return checker::not_run(scenario, Status::error, "it cannot be replayed: " + *diagnosis.error);
  if (capsule.trigger == "spike" && !diagnosis.first) {
    Result result = diagnosis.spike ? checker::not_run(scenario, Status::failed, describe_spike(*diagnosis.spike))
                                    : checker::not_run(scenario, Status::inconclusive, "the spike did not come back");
    result.outcome = Outcome::completed;
    result.batches_run = 1;
    return result;
  }
  Result result = diagnosis.first
                      ? checker::not_run(scenario, Status::failed, std::string(kProperty) + " was violated")
                      : checker::not_run(scenario, Status::inconclusive, "the non-finite value did not come back");
  result.outcome = Outcome::completed;
  result.batches_run = 1;
  result.precision = capsule.precision;
  if (!diagnosis.device.empty()) result.device = diagnosis.device;
  result.first_nonfinite = diagnosis.first;
  std::ranges::find(result.properties, kProperty, &PropertyResult::name)->verdict =
      diagnosis.first ? Verdict::violated : Verdict::inconclusive;
  if (const auto& first = diagnosis.first) {
    const auto [line, library] = split_source(first->source.value_or(""));
    result.findings.push_back(
        {.property = std::string(kProperty),
         .message = (diagnosis.divergence ? describe_divergence(*diagnosis.divergence) + "; " : "") +
                    describe_origin(diagnosis),
         .where = {first->rank, capsule.window, first->batch},
         .cause = "replayed",
         .source = line,
         .library = library});
  }
  return result;
}

}  // namespace misstep::capsule
