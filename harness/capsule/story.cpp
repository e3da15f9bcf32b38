#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>

#include "harness/capsule/diagnosis.h"
#include "harness/support/text.h"

namespace misstep::capsule {
namespace {

/// The longest label, and the column at which the text starts after the indent and a space.
constexpr std::size_t kLabelWidth = 10;
constexpr std::size_t kTextColumn = kLabelWidth + 3;
/// So many fit on a row or two. The report has them all.
constexpr std::size_t kRecentShown = 6;
constexpr std::size_t kSamplesShown = 12;

std::string row(std::string_view label, std::string_view text, bool wrap = true) {
  const std::string safe = printable(text);
  return fmt::format("  {:<{}} {}\n", label, kLabelWidth, wrap ? wrapped(safe, kTextColumn) : safe);
}

std::string describe_range(const Range& range) {
  if (range.type.empty()) return fmt::format("the number {:g}", range.min.value_or(0));
  std::vector<std::string> parts;
  if (range.min && range.max) {
    parts.push_back(*range.min == *range.max ? fmt::format("{:g}", *range.min)
                                             : fmt::format("{:g} to {:g}", *range.min, *range.max));
  }
  if (range.nan > 0) parts.push_back(fmt::format("{} NaN", range.nan));
  if (range.inf > 0) parts.push_back(fmt::format("{} infinite", range.inf));
  return fmt::format("{} [{}]  {}", range.type, fmt::join(range.shape, ", "), fmt::join(parts, ", "));
}

std::string describe_samples(const Diagnosis& diagnosis, std::span<const std::int64_t> samples) {
  if (samples.empty())
    return "no single sample was found to cause it: it comes from the whole batch or from the weights";
  const std::size_t shown = std::min(samples.size(), kSamplesShown);
  const std::string which =
      fmt::format("sample{} {}{} of the batch{}", samples.size() > 1 ? "s" : "", fmt::join(samples.first(shown), ", "),
                  shown < samples.size() ? fmt::format(" and {} more", samples.size() - shown) : "",
                  diagnosis.batch_size > 0 ? fmt::format("'s {}", diagnosis.batch_size) : "");
  if (!diagnosis.samples_confirmed) return which + ", counting from 0";
  return *diagnosis.samples_confirmed
             ? fmt::format("{}, counting from 0; without {} the batch is sound", which,
                           samples.size() > 1 ? "them" : "it")
             : fmt::format("it shows in {}, counting from 0; that nothing else causes it was not confirmed", which);
}

std::string describe_survival(const Diagnosis& diagnosis) {
  const auto verdict = [](std::optional<bool> survives) {
    return !survives ? "could not be tried" : *survives ? "survives" : "fails too";
  };
  if (diagnosis.fp32_survives == false && diagnosis.bf16_survives == false) {
    return "it fails in fp32 and in bf16, so precision is not the cause";
  }
  return fmt::format("fp32 {}; bf16 {}", verdict(diagnosis.fp32_survives), verdict(diagnosis.bf16_survives));
}

std::string recent(std::string_view label, std::span<const double> values) {
  if (values.empty()) return "";
  return row(label, fmt::format("{:.4g}", fmt::join(values.last(std::min(values.size(), kRecentShown)), "  ")));
}

std::string describe_capsule(const Capsule& capsule) {
  const std::string what = capsule.trigger == "spike"    ? "spike"
                           : capsule.trigger == "update" ? "non-finite weight"
                                                         : "non-finite " + capsule.trigger;
  std::string text = fmt::format("a {} at batch {}, window {}", what, capsule.batch, capsule.window);
  if (capsule.ranks > 1) text += fmt::format(", of a run on {} ranks", capsule.ranks);
  text += fmt::format("; {} on {}", capsule.precision ? name_of(*capsule.precision) : "run", capsule.device);
  if (capsule.scale != 1) text += fmt::format(", loss scale {:g}", capsule.scale);
  return capsule.torch.empty() ? text : text + "; PyTorch " + capsule.torch;
}

std::string tell_samples(const Diagnosis& diagnosis) {
  std::string text;
  if (diagnosis.samples) text += row("sample:", describe_samples(diagnosis, *diagnosis.samples));
  if (const std::span indices = diagnosis.data_indices; !indices.empty()) {
    text += row("data set:", fmt::format("{} {}{}", indices.size() > 1 ? "indices" : "index",
                                         fmt::join(indices.first(std::min(indices.size(), kSamplesShown)), ", "),
                                         indices.size() > kSamplesShown ? " and more" : ""));
  }
  return text;
}

std::string tell_reproduced(const Diagnosis& diagnosis) {
  std::string text = row("origin:", describe_origin(diagnosis));
  if (const auto& source = diagnosis.first->source) {
    const auto [line, library] = split_source(*source);
    text += row("source:", line + (diagnosis.code ? "  " + *diagnosis.code : ""), /*wrap=*/false);
    if (!library.empty()) text += row("library:", library + "  " + diagnosis.library_code.value_or(""), /*wrap=*/false);
  }
  if (diagnosis.spoiled_weight) return text;
  for (std::size_t i = 0; i < diagnosis.inputs.size(); ++i) {
    text += row(i == 0 ? "inputs:" : "", describe_range(diagnosis.inputs[i]), /*wrap=*/false);
  }
  if (diagnosis.fed_by) text += row("fed by:", *diagnosis.fed_by);
  if (diagnosis.output) text += row("output:", describe_range(*diagnosis.output), /*wrap=*/false);
  text += tell_samples(diagnosis);
  if (diagnosis.fp32_survives || diagnosis.bf16_survives) text += row("precision:", describe_survival(diagnosis));
  return text;
}

std::string tell_absence(const Capsule& capsule, const Diagnosis& diagnosis) {
  std::string text = fmt::format("the {} did not come back", capsule.trigger == "spike" ? "spike" : "non-finite value");
  if (diagnosis.loss) text += fmt::format(": the batch's loss is {:g}", *diagnosis.loss);
  return row("result:", text + (diagnosis.script_changed
                                    ? ". The change to the script may have cured it."
                                    : ". It came from something that a capsule does not hold, such as a file, another "
                                      "rank, a kernel that is not deterministic, or faulty hardware."));
}

}  // namespace

std::string describe_divergence(const Divergence& divergence) {
  return fmt::format("the run diverged: its {} grew from {:.3g} to {:.3g} in {}", divergence.what, divergence.from,
                     divergence.to, counted(divergence.steps, "step"));
}

std::string describe_spike(const Spike& spike) {
  return fmt::format("batch {} on rank {} took the gradient's norm to {:.4g}", spike.batch, spike.rank, spike.norm);
}

std::string describe_origin(const Diagnosis& diagnosis) {
  const FirstNonFinite& first = *diagnosis.first;
  const std::string batch = fmt::format("batch {} on rank {}", first.batch, first.rank);
  if (diagnosis.spoiled_weight) {
    return fmt::format(
        "the weight {} was not finite when {} began: the update before it, or the script itself, made it so",
        *diagnosis.spoiled_weight, batch);
  }
  const std::string where =
      fmt::format("{}in the {} of {}", first.module ? "in module " + *first.module + ", " : "",
                  first.phase == Phase::update ? "update" : std::string(name_of(first.phase)) + " pass", batch);
  if (!first.op) return "a non-finite value appeared outside PyTorch's operations, " + where;
  if (diagnosis.inherited) {
    return fmt::format("the data was not finite before the model got it; {} was the first to use it, {}", *first.op,
                       where);
  }
  return fmt::format("{} made the first non-finite value, {}", *first.op, where);
}

std::string tell(const Capsule& capsule, const Diagnosis& diagnosis) {
  std::string text = row("capsule:", describe_capsule(capsule));
  text += recent("losses:", capsule.losses) + recent("norms:", capsule.norms);
  if (diagnosis.divergence) {
    text += row("cause:", describe_divergence(*diagnosis.divergence) +
                              ", so the operation that overflowed first is a symptom. Try a lower learning rate, a "
                              "warm-up or clipping.");
  }
  if (diagnosis.script_changed) text += row("note:", "the script has changed since the capsule was saved");
  if (!diagnosis.torch.empty() && diagnosis.torch != capsule.torch)
    text += row("note:", "replayed on PyTorch " + diagnosis.torch);
  if (capsule.device == "cuda" && diagnosis.device == "cpu") {
    text += row("note:", "replayed on the CPU, whose random numbers and 16-bit arithmetic are not a GPU's");
  }
  if (!diagnosis.ranks_missing.empty()) {
    text += row("note:", fmt::format("the capsules of these ranks are not beside this one: {}",
                                     fmt::join(diagnosis.ranks_missing, ", ")));
  }
  if (diagnosis.spike) return text + row("origin:", describe_spike(*diagnosis.spike)) + tell_samples(diagnosis);
  if (!diagnosis.error) return text + (diagnosis.first ? tell_reproduced(diagnosis) : tell_absence(capsule, diagnosis));
  text += row("problem:", "it cannot be replayed: " + *diagnosis.error);
  std::istringstream lines(diagnosis.program_output);
  std::string line;
  for (std::string_view label = "output:"; std::getline(lines, line); label = "")
    text += row(label, line, /*wrap=*/false);
  return text;
}

}  // namespace misstep::capsule
