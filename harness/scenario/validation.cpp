#include "harness/scenario/validation.h"

#include <fmt/format.h>

#include "harness/scenario/defects.h"
#include "harness/scenario/program.h"
#include "harness/support/text.h"
#include "trainer/timetable.h"

namespace misstep {
namespace {

constexpr double kMostParameters = 4e9;
constexpr std::size_t kMostFaults = 10000;
constexpr std::int64_t kMostNeuronSteps = 1 << 18;

class Validator {
 public:
  Validator(const Scenario& scenario, const Node& document) : scenario_(scenario), document_(document) {}

  void require(bool holds, const std::string& path, const std::string& cause, const std::string& hint = "") const {
    if (!holds) throw InputError(document_.place_of(path), cause, hint);
  }

  void require_known(const std::string& name, const std::string& path, std::string_view what,
                     const std::vector<std::string>& known, const std::string& where_listed) const {
    if (std::ranges::find(known, name) != known.end()) return;
    const std::string hint = suggest(name, known) + " " + where_listed;
    require(false, path, fmt::format("unknown {} {}", what, in_quotes(name)), std::string(trim(hint)));
  }

  void check_workload() const {
    const Workload& workload = scenario_.workload;
    const bool classifies = workload.model != ModelKind::ctc && workload.model != ModelKind::detector;
    require(workload.samples >= scenario_.trainer.ranks, "workload.samples",
            fmt::format("{} cannot be dealt out to {} ranks", counted(workload.samples, "sample"),
                        scenario_.trainer.ranks));
    require(!workload.batch_norm || workload.model == ModelKind::mlp, "workload.batch_norm",
            "only the mlp has batch_norm");
    require(workload.holdout == 0 || classifies, "workload.holdout", "only mlp, snn and lm can be tested on a holdout");
    require(!scenario_.evaluates() || !workload.data || workload.holdout > 0,
            scenario_.trainer.early_stop ? "trainer.early_stop" : "faults",
            "a validation loss needs rows to measure it on", "set workload.holdout, for example to 0.2");
    require(!scenario_.expect.min_accuracy || workload.holdout > 0, "expect.min_accuracy",
            "an accuracy needs data to measure it on", "set workload.holdout, for example to 0.2");
    check_model_size(workload, /*columns=*/0, document_);
  }

  void check_policy() const {
    const Policy& policy = scenario_.trainer;
    require(!policy.optimizer.nesterov || (policy.optimizer.momentum > 0 && policy.optimizer.dampening == 0),
            "trainer.optimizer.nesterov", "nesterov needs a momentum, and no dampening");
    if (const auto& scaler = policy.scaler; scaler && scaler->min) {
      require(scaler->initial >= *scaler->min, "trainer.scaler.initial",
              fmt::format("the scale starts at {:g}, below its minimum of {:g}", scaler->initial, *scaler->min),
              "set trainer.scaler.min lower, or to null");
    }
    if (const auto& watch = policy.scale_watch) {
      require(watch->low <= watch->high, "trainer.scale_watch.low",
              fmt::format("the band's low end, {:g}, is above its high end, {:g}", watch->low, watch->high));
    }
  }

  void check_fault(const Fault& fault, const std::string& path) {
    const Workload& workload = scenario_.workload;
    const auto require_within = [&](const Selection& selection, const char* key, const char* noun, const char* plural,
                                    std::int64_t count, const char* holder) {
      require(selection.highest() < count, path + "." + key,
              fmt::format("{} {} is past the last {}, {}", noun, selection.highest(), noun, count - 1),
              fmt::format("{} has {}, numbered from 0", holder, counted(count, noun, plural)));
    };
    const Timetable timetable(scenario_.trainer, workload.samples, workload.batch_size, workload.epochs);
    require_within(fault.batch, "batch", "batch", "batches", timetable.batches(), "each rank");
    require_within(fault.rank, "rank", "rank", "ranks", scenario_.trainer.ranks, "the run");
    require_within(fault.samples, "samples", "sample", "samples", workload.batch_size, "a batch");
    require(fault.kind != FaultKind::memory_limit || fault.bytes.has_value() != fault.of_peak.has_value(), path,
            R"(a memory_limit needs either "bytes" or "of_peak")");
    // A new process does not know which overflow was under way, and the resume would be blamed for the difference.
    require(!fault.lasting || std::ranges::none_of(scenario_.faults, relaunches, &Fault::kind), path + ".lasting",
            "a lasting overflow cannot be carried over a restart", "list the batches that overflow instead");
    if (fault.module && modules_.empty()) modules_ = module_names(workload);
    if (fault.module) require_known(*fault.module, path + ".module", "module", modules_, "");
  }

 private:
  const Scenario& scenario_;
  const Node& document_;
  std::vector<std::string> modules_;
};

}  // namespace

std::vector<std::string> module_names(const Workload& workload) {
  const ModelKind model = workload.model;
  std::vector<std::string> names;
  if (model == ModelKind::ctc || model == ModelKind::detector) names.emplace_back("input");
  if (model == ModelKind::lm) names.emplace_back("embedding");
  for (std::int64_t layer = 0; layer < workload.depth; ++layer) {
    if (model == ModelKind::lm || model == ModelKind::detector)
      names.push_back(fmt::format("layers.{}.attention", layer));
    names.push_back(fmt::format("layers.{}", layer));
    for (std::int64_t step = 0; model == ModelKind::snn && step < workload.sample_length(); ++step) {
      names.push_back(fmt::format("neurons.{}.step{}", layer, step));
    }
  }
  if (model == ModelKind::detector) {
    names.insert(names.end(), {"heatmap_head", "heatmap_loss", "box_head", "box_loss"});
  } else {
    names.emplace_back("head");
  }
  return names;
}

void check_model_size(const Workload& workload, std::int64_t columns, const Node& document) {
  const bool has_attention = workload.model == ModelKind::lm || workload.model == ModelKind::detector;
  const auto parameters =
      static_cast<double>(workload.width * (workload.width * workload.depth * (has_attention ? 12 : 1) + columns));
  if (parameters > kMostParameters) {
    throw InputError(document.place_of("workload.width"),
                     fmt::format("the model would have about {:.1e} parameters, and the limit is {:.0e}", parameters,
                                 kMostParameters));
  }
  if (workload.model == ModelKind::snn && workload.depth * workload.sample_length() > kMostNeuronSteps) {
    throw InputError(document.place_of("workload.length"),
                     fmt::format("the snn's depth times its length is {}, and the limit is {}",
                                 workload.depth * workload.sample_length(), kMostNeuronSteps));
  }
}

void check_scenario(const Scenario& scenario, const Node& document, const std::vector<std::string>& properties) {
  Validator validator(scenario, document);
  validator.require(scenario.faults.size() <= kMostFaults, "faults",
                    fmt::format("there are {} faults, and the limit is {}", scenario.faults.size(), kMostFaults),
                    "one fault can name a list or a range of batches");
  check_program(scenario, document);
  if (!scenario.program) validator.check_workload();
  validator.check_policy();
  for (std::size_t i = 0; i < scenario.faults.size() && !scenario.program; ++i) {
    validator.check_fault(scenario.faults[i], fmt::format("faults.{}", i));
  }
  if (scenario.defect) {
    validator.require_known(*scenario.defect, "defect", "defect", names_in(kDefectCatalogue),
                            "`misstep list defects` shows them all");
  }
  for (std::size_t i = 0; scenario.expect.warned && i < scenario.expect.warned->size(); ++i) {
    validator.require_known((*scenario.expect.warned)[i], fmt::format("expect.warned.{}", i), "property", properties,
                            "");
  }
  for (std::size_t i = 0; i < scenario.expect.violated.size(); ++i) {
    validator.require_known(scenario.expect.violated[i], fmt::format("expect.violated.{}", i), "property", properties,
                            "`misstep list properties` shows them all");
  }
}

}  // namespace misstep
