#include "harness/worker/workloads/synthetic.h"

#include <algorithm>
#include <array>

#include "harness/scenario/data_file.h"
#include "trainer/random.h"

namespace misstep::workloads {
namespace {

/// Two offsets, a width and a height.
constexpr std::int64_t kBoxNumbers = 4;
/// Sides run from 120 to 320 pixels, so that some areas fit fp16 and some do not.
constexpr double kMiddleSidePixels = 220;
constexpr double kPixelsPerDeviation = 50;
/// It is odd, so that no two tokens of the 64 have the same first successor.
constexpr std::int64_t kTokenMultiplier = 5;

/// Draws one sample.
class Generator {
 public:
  Generator(const Task& task, std::uint64_t seed, std::int64_t index)
      : task_(task), seed_(seed), random_(seed, Stream::data, 1, index) {}

  /// A point near its class's centre.
  Sample point() {
    Sample sample{.length = task_.positions, .labels = {random_.below(task_.classes)}};
    add_features(sample, sample.labels[0], task_.positions);
    return sample;
  }

  /// A few signs, each held for some frames. Class 0 is CTC's blank.
  Sample utterance() {
    const std::int64_t most_signs = std::max<std::int64_t>(2, task_.positions / 4);
    Sample sample{.length = between(std::max<std::int64_t>(2, task_.positions / 2), task_.positions),
                  .labels = std::vector<std::int64_t>(most_signs, kIgnored)};
    const std::int64_t signs = between(2, most_signs);
    // No sign follows itself, so one frame for each is enough for an alignment.
    for (std::int64_t i = 0, sign = random_.below(task_.classes - 1); i < signs; ++i) {
      sign = (sign + between(1, task_.classes - 2)) % (task_.classes - 1);
      sample.labels[i] = sign + 1;
    }
    for (std::int64_t frame = 0; frame < sample.length; ++frame) {
      add_features(sample, sample.labels[frame * signs / sample.length], task_.features);
    }
    sample.inputs.resize(task_.positions * task_.features);
    return sample;
  }

  /// Voxels, of which some are an object's centre, with a box in pixels: two offsets, a width and a height.
  Sample scene() {
    Sample sample{.length = between(task_.positions / 2, task_.positions)};
    for (std::int64_t voxel = 0; voxel < sample.length; ++voxel) {
      sample.labels.push_back(voxel == 0 || random_.below(4) == 0 ? 1 : 0);
      add_features(sample, sample.labels.back(), task_.features - kBoxNumbers);
      for (const double middle : std::array{0.0, 0.0, kMiddleSidePixels, kMiddleSidePixels}) {
        const double deviation = 4 * random_.uniform() - 2;
        sample.inputs.push_back(static_cast<float>(deviation));
        sample.targets.push_back(static_cast<float>(middle + kPixelsPerDeviation * deviation));
      }
    }
    sample.inputs.resize(task_.positions * task_.features);
    sample.labels.resize(task_.positions, kIgnored);
    sample.targets.resize(task_.positions * kBoxNumbers);
    return sample;
  }

  /// A Markov chain of tokens. Its first quarter is a prompt, whose labels are ignored, like the padding's.
  Sample sentence() {
    Sample sample{std::vector<float>(task_.positions),
                  between(std::max<std::int64_t>(1, task_.positions / 4), task_.positions),
                  std::vector<std::int64_t>(task_.positions, kIgnored)};
    for (std::int64_t i = 0, token = random_.below(task_.classes); i < sample.length; ++i) {
      sample.inputs[i] = static_cast<float>(token);
      token = (kTokenMultiplier * token + between(1, 2)) % task_.classes;
      if (i >= sample.length / 4) sample.labels[i] = token;
    }
    return sample;
  }

 private:
  std::int64_t between(std::int64_t low, std::int64_t high) { return low + random_.below(high - low + 1); }

  void add_features(Sample& sample, std::int64_t label, std::int64_t count) {
    Random centre(seed_, Stream::data, 2, label);
    for (std::int64_t i = 0; i < count; ++i)
      sample.inputs.push_back(static_cast<float>(centre.normal() + random_.normal()));
  }

  const Task& task_;
  std::uint64_t seed_;
  Random random_;
};

}  // namespace

Task synthetic_task(const Workload& workload, std::uint64_t seed) {
  const std::int64_t length = workload.sample_length();
  Task task{.positions = 16, .classes = 4};
  Sample (Generator::*draw)() = &Generator::point;
  if (workload.model == ModelKind::ctc) {
    task = {.positions = length, .features = 12, .classes = 8, .labels_are_units = false};
    draw = &Generator::utterance;
  } else if (workload.model == ModelKind::detector) {
    task = {.positions = length, .features = 8, .classes = 2, .labels_are_units = false};
    draw = &Generator::scene;
  } else if (workload.model == ModelKind::lm) {
    task = {.positions = length, .classes = 64, .has_tokens = true, .typical_units = static_cast<double>(length) / 2};
    draw = &Generator::sentence;
  }

  const auto scale = task.has_tokens ? 1 : static_cast<float>(workload.input_scale);
  task.training = [shape = task, draw, seed, scale](std::int64_t index) {
    Sample sample = (Generator(shape, seed, index).*draw)();
    for (float& input : sample.inputs) input *= scale;
    return sample;
  };
  task.held_out = [training = task.training, first = workload.samples](std::int64_t index) {
    return training(first + index);
  };
  task.held_out_samples = held_out_rows(workload.samples, workload.holdout);
  return task;
}

}  // namespace misstep::workloads
