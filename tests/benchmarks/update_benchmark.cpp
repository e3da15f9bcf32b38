// Times the trainer's update against PyTorch's, and against a bare pass over the same memory. Each follows a backward
// pass of its own, and whatever ours takes longer than PyTorch's is charged to our update.
// Prints JSON on stdout and progress on stderr.

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

#include "tests/benchmarks/update_contenders.h"
#include "tests/benchmarks/update_device.h"
#include "trainer/trainer.h"

namespace misstep::benchmarks {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

struct Size {
  std::int64_t parameters;
  std::int64_t width;
  std::int64_t rounds;
};

constexpr Size kSizes[] = {{1'000'000, 80, 101}, {16'000'000, 320, 41}, {160'000'000, 1000, 7}};
constexpr std::int64_t kHeadlineParameters = 16'000'000;
constexpr std::int64_t kWarmUpRounds = 2;

/// After each of the trainer's windows the others take a turn, so that a change in the machine's load falls on all.
class Rounds : public Observer {
 public:
  Rounds(const Size& size, const UpdateDevice& device)
      : device_(device), theirs_(size.parameters, size.width, device.device), pytorch_(theirs_) {}

  void follow(const FlatState& flat) { flat_ = &flat; }

  void on_backward_begin() override { lap(); }
  void on_backward_end() override { times_["our backward"].push_back(lap()); }
  void on_window_end(const WindowResult& result) override {
    times_["ours"].push_back(lap());
    if (!result.applied || result.clip >= 1) throw std::runtime_error("the trainer skipped the step or the clip");
    time_pytorch("fastest", [this] { pytorch_.fastest(); });
    time_pytorch("default", [this] { pytorch_.usual(/*set_to_none=*/true); });
    time_pytorch("zeroing", [this] { pytorch_.usual(/*set_to_none=*/false); });
    time_passes();
    times_["added to backward"].push_back(times_["our backward"].back() - times_["fastest backward"].back());
  }

  [[nodiscard]] double median_ms(const std::string& name) const {
    std::vector<double> times(times_.at(name).begin() + kWarmUpRounds, times_.at(name).end());
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  [[nodiscard]] double bare_pass_ms() const {
    double best = HUGE_VAL;
    for (std::size_t way = 0; way < device_.bare_passes.size(); ++way) {
      best = std::min(best, median_ms(fmt::format("bare {}", way)));
    }
    return best;
  }

 private:
  double lap() {
    device_.synchronise();
    const Clock::time_point now = Clock::now();
    return std::chrono::duration<double, std::milli>(now - std::exchange(last_, now)).count();
  }

  void time_pytorch(const std::string& name, const std::function<void()>& update) {
    const at::Tensor loss = theirs_.loss();
    lap();
    backward_on_this_thread(loss, pytorch_.scale());
    times_[name + " backward"].push_back(lap());
    update();
    times_[name].push_back(lap());
    pytorch_.drop_gradients();
  }

  void time_passes() {
    const std::span<float> gradients = floats_of(flat_->gradients);
    const auto bytes = flat_->gradients.options().dtype(at::kByte);
    const at::Tensor scratch =
        at::zeros({static_cast<std::int64_t>(device_.kernels->scratch_bytes(gradients.size()))}, bytes);
    const at::Tensor summary = at::zeros({sizeof(kernels::Summary)}, bytes);
    lap();
    device_.kernels->summarise(gradients, 0, scratch.data_ptr(), static_cast<kernels::Summary*>(summary.data_ptr()));
    times_["summarise"].push_back(lap());
    const kernels::Buffers buffers{flat_->weights.data_ptr<float>(), gradients.data(),
                                   flat_->first_moment.data_ptr<float>(), flat_->second_moment.data_ptr<float>()};
    for (std::size_t way = 0; way < device_.bare_passes.size(); ++way) {
      device_.bare_passes[way](buffers, gradients.size());
      times_[fmt::format("bare {}", way)].push_back(lap());
    }
  }

  const UpdateDevice& device_;
  Layers theirs_;
  PyTorchUpdate pytorch_;
  const FlatState* flat_ = nullptr;
  Clock::time_point last_;
  std::map<std::string, std::vector<double>> times_;
};

Json compare(const Size& size, const UpdateDevice& device) {
  at::set_num_threads(device.threads);
  const Layers ours(size.parameters, size.width, device.device);
  Model model{.loss = [&](const Batch& /*batch*/, ForwardPass& /*pass*/) {
    // The policy's fp16 is there for its loss scale. The products stay in fp32, as PyTorch's do here.
    const Autocast fp32(device.device.type(), Precision::fp32);
    return ours.loss();
  }};
  for (const at::Tensor& weight : ours.weights) model.parameters.push_back({"", weight});
  Policy policy{.precision = Precision::fp16, .optimizer = {.lr = kLearningRate, .weight_decay = kWeightDecay}};
  policy.clip_norm = kClipNorm;
  TensorData data({{at::zeros({kWarmUpRounds + size.rounds})}});
  Rounds rounds(size, device);
  Trainer trainer(policy, model, data, {.batch_size = 1, .observer = &rounds, .fused_accumulation = true});
  rounds.follow(trainer.state());
  trainer.run();

  // A backward pass that is quicker than PyTorch's earns the update nothing.
  const double added_ms = rounds.median_ms("added to backward");
  const double ours_ms = rounds.median_ms("ours") + std::max(added_ms, 0.0);
  return {{"parameters", size.parameters},
          {"threads", device.threads},
          {"device", device.device.str()},
          {"ours_ms", ours_ms},
          {"main_pass_ms", rounds.median_ms("ours")},
          {"added_to_backward_ms", added_ms},
          {"pytorch_backward_ms", rounds.median_ms("fastest backward")},
          {"fastest_ms", rounds.median_ms("fastest")},
          {"default_ms", rounds.median_ms("default")},
          {"pytorch_ms", rounds.median_ms("zeroing")},
          {"bare_pass_ms", rounds.bare_pass_ms()},
          {"over_fastest", rounds.median_ms("fastest") / ours_ms},
          {"over_default", rounds.median_ms("default") / ours_ms},
          {"speedup", rounds.median_ms("zeroing") / ours_ms},
          {"over_bare_pass", rounds.median_ms("ours") / rounds.bare_pass_ms()},
          {"summarise_gb_per_second",
           static_cast<double>(trainer.state().gradients.nbytes()) / rounds.median_ms("summarise") / 1e6}};
}

Json run(const std::vector<UpdateDevice>& devices) {
  // Otherwise glibc gives PyTorch's gradients back to the kernel after each step, and its backward pass faults them in.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
  Json rows = Json::array();
  Json headline;
  for (const Size& size : kSizes) {
    for (const UpdateDevice& device : devices) {
      const Json row = compare(size, device);
      fmt::print(stderr, "update: {:3}M parameters, {} thread(s): {:.2f} times PyTorch's fastest, {:.2f} bare passes\n",
                 size.parameters / 1'000'000, device.threads, row["over_fastest"].get<double>(),
                 row["over_bare_pass"].get<double>());
      if (size.parameters == kHeadlineParameters && device.threads == 1) headline = row;
      rows.push_back(row);
    }
  }
  return {{"update_over_fastest", headline["over_fastest"]},
          {"update_over_default", headline["over_default"]},
          {"update_speedup", headline["speedup"]},
          {"update_over_bare_pass", headline["over_bare_pass"]},
          {"update", rows},
          {"summarise_gb_per_second", headline["summarise_gb_per_second"]}};
}

std::vector<UpdateDevice> devices_for(const std::vector<std::string_view>& arguments) {
  using Arguments = std::vector<std::string_view>;
  std::vector<UpdateDevice> devices;
  if (arguments == Arguments{"--device", "cuda"}) {
    devices.push_back(cuda_update_device());
  } else if (arguments.empty() || arguments == Arguments{"--device", "cpu"}) {
    devices.push_back(cpu_update_device(1));
    if (const int all = at::get_num_threads(); all > 1) devices.push_back(cpu_update_device(all));
  } else {
    throw std::runtime_error("usage: misstep_update_benchmark [--device cpu|cuda]");
  }
  return devices;
}

}  // namespace
}  // namespace misstep::benchmarks

int main(int argc, char** argv) {
  namespace benchmarks = misstep::benchmarks;
  try {
    fmt::print("{}\n", benchmarks::run(benchmarks::devices_for({argv + 1, argv + argc})).dump(2));
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 2;
  }
}
