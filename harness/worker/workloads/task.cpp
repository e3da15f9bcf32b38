#include "harness/worker/workloads/task.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

#include "harness/scenario/data_file.h"
#include "harness/worker/workloads/synthetic.h"
#include "trainer/random.h"

namespace misstep::workloads {
namespace {

/// A column that deviates by less than this share of its mean is constant, but for the rounding of that mean.
constexpr double kLeastRelativeDeviation = 1e-12;
/// A token is a byte.
constexpr std::int64_t kByteValues = 256;
/// Standardised inputs still fit fp16 after this, and their products do not.
constexpr float kLargeInputFactor = 1e4F;

struct Split {
  std::vector<std::int64_t> training;
  std::vector<std::int64_t> held_out;
};

/// Files are often sorted, so the held-out rows are drawn at random. The rest keep their order.
Split split_rows(std::int64_t rows, double holdout, std::uint64_t seed) {
  Split split;
  Random random(seed, Stream::data);
  std::int64_t wanted = held_out_rows(rows, holdout);
  for (std::int64_t row = 0; row < rows; ++row) {
    const bool held = random.below(rows - row) < wanted;
    wanted -= held ? 1 : 0;
    (held ? split.held_out : split.training).push_back(row);
  }
  return split;
}

/// An epoch that is longer than the file goes round it again.
void serve_rows(Task& task, Split split, const std::function<Sample(std::int64_t)>& sample_of_row) {
  task.held_out_samples = std::ssize(split.held_out);
  const auto from = [&](std::vector<std::int64_t>& rows) {
    return [rows = std::move(rows), sample_of_row](std::int64_t index) {
      return sample_of_row(rows[index % std::ssize(rows)]);
    };
  };
  task.training = from(split.training);
  task.held_out = from(split.held_out);
}

/// To mean 0 and variance 1 over the training rows.
void standardise(Table& table, const std::vector<std::int64_t>& rows) {
  const auto count = static_cast<double>(rows.size());
  for (std::int64_t column = 0; column < table.columns; ++column) {
    const auto cell = [&](std::int64_t row) -> double& { return table.features[row * table.columns + column]; };
    double sum = 0;
    double squares = 0;
    for (const std::int64_t row : rows) sum += cell(row);
    const double mean = sum / count;
    for (const std::int64_t row : rows) squares += std::pow(cell(row) - mean, 2);
    const double deviation = std::sqrt(squares / count);
    const bool varies = deviation > kLeastRelativeDeviation * std::abs(mean);
    for (std::int64_t row = 0; row < std::ssize(table.labels); ++row)
      cell(row) = varies ? (cell(row) - mean) / deviation : 0;
  }
}

Task table_task(const Workload& workload, std::uint64_t seed) {
  const auto table = std::make_shared<Table>(read_table(*workload.data, {*workload.data}, workload.table));
  Split split = split_rows(std::ssize(table->labels), workload.holdout, seed);
  standardise(*table, split.training);
  Task task{.positions = table->columns, .classes = std::max<std::int64_t>(table->classes, 2)};
  serve_rows(task, std::move(split), [table, scale = workload.input_scale](std::int64_t row) {
    Sample sample{.length = table->columns, .labels = {table->labels[row]}};
    for (std::int64_t column = 0; column < table->columns; ++column) {
      sample.inputs.push_back(static_cast<float>(table->features[row * table->columns + column] * scale));
    }
    return sample;
  });
  return task;
}

Task text_task(const Workload& workload, std::uint64_t seed) {
  const std::int64_t positions = workload.sample_length();
  const auto lines =
      std::make_shared<std::vector<std::string>>(read_sequences(*workload.data, {*workload.data}, positions));
  const auto labels_in = [](const std::string& line) { return static_cast<double>(line.size() - 1); };
  Task task{.positions = positions, .classes = kByteValues, .has_tokens = true};
  task.typical_units = std::transform_reduce(lines->begin(), lines->end(), 0.0, std::plus(), labels_in) /
                       static_cast<double>(lines->size());
  serve_rows(task, split_rows(std::ssize(*lines), workload.holdout, seed), [lines, positions](std::int64_t row) {
    const std::string& line = (*lines)[row];
    Sample sample{std::vector<float>(positions), std::ssize(line) - 1, std::vector<std::int64_t>(positions, kIgnored)};
    for (std::int64_t i = 0; i < sample.length; ++i) {
      sample.inputs[i] = static_cast<unsigned char>(line[i]);
      sample.labels[i] = static_cast<unsigned char>(line[i + 1]);
    }
    return sample;
  });
  return task;
}

}  // namespace

std::int64_t Task::units(const Sample& sample) const {
  return labels_are_units ? std::ssize(sample.labels) - std::ranges::count(sample.labels, kIgnored) : 1;
}

void Task::degenerate(Sample& sample, Degenerate how) const {
  switch (how) {
    case Degenerate::no_labels:
      std::ranges::fill(sample.labels, kIgnored);
      return;
    case Degenerate::zeros:
      std::ranges::fill(sample.inputs, 0);
      return;
    case Degenerate::all_masked:
    case Degenerate::too_short:
      sample.length = how == Degenerate::too_short ? 1 : 0;
      std::fill(sample.inputs.begin() + sample.length * features, sample.inputs.end(), 0);
      return;
    case Degenerate::large:
      for (float& input : sample.inputs)
        input = has_tokens ? static_cast<float>(classes - 1) : input * kLargeInputFactor;
      return;
  }
}

Task make_task(const Workload& workload, std::uint64_t seed) {
  if (!workload.data) return synthetic_task(workload, seed);
  return workload.model == ModelKind::lm ? text_task(workload, seed) : table_task(workload, seed);
}

}  // namespace misstep::workloads
