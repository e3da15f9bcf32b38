// Times the guarded update against PyTorch's, and its main pass against a bare pass over the same memory.
// Prints JSON on stdout and progress on stderr.

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

#include "tests/benchmarks/update_contenders.h"
#include "tests/benchmarks/update_device.h"

namespace misstep::benchmarks {
namespace {

using Json = nlohmann::ordered_json;
using Contender = std::function<void()>;

struct Size {
  std::int64_t parameters;
  std::size_t repetitions;
};

constexpr Size kSizes[] = {{1'000'000, 101}, {16'000'000, 31}, {160'000'000, 5}};
constexpr std::int64_t kHeadlineParameters = 16'000'000;
constexpr std::int64_t kTensors = 150;

double time_ms(const Contender& contender, const Model& model, const UpdateDevice& device) {
  model.refill_gradients();
  device.synchronise();
  const auto start = std::chrono::steady_clock::now();
  contender();
  device.synchronise();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

/// The contenders take turns, so that a change in the machine's load falls on all of them alike.
std::vector<double> median_ms(const std::vector<Contender>& contenders, std::size_t repetitions, const Model& model,
                              const UpdateDevice& device) {
  for (const Contender& warm_up : contenders) time_ms(warm_up, model, device);
  std::vector<std::vector<double>> samples(contenders.size());
  for (std::size_t repetition = 0; repetition < repetitions; ++repetition) {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      samples[turn].push_back(time_ms(contenders[turn], model, device));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

Json compare(const Size& size, const Model& model, const UpdateDevice& device) {
  at::set_num_threads(device.threads);
  GuardedUpdate ours(model, *device.kernels);
  PyTorchUpdate pytorch(model);
  enum Turn { kOurs, kPyTorch, kSummarise, kMainPass, kFirstBarePass };
  std::vector<Contender> contenders{[&] { ours.run(); }, [&] { pytorch.run(); }, [&] { ours.summarise(); },
                                    [&] { ours.run_main_pass(); }};
  for (const auto& bare_pass : device.bare_passes) {
    contenders.emplace_back([&] { bare_pass(model.buffers(), size.parameters); });
  }

  const std::vector<double> ms = median_ms(contenders, size.repetitions, model, device);
  if (!ours.did_all_the_work()) throw std::runtime_error("the guarded update skipped the step or the clip");
  const double bare_pass_ms = *std::min_element(ms.begin() + kFirstBarePass, ms.end());
  return {{"parameters", size.parameters},
          {"threads", device.threads},
          {"device", device.device.str()},
          {"ours_ms", ms[kOurs]},
          {"pytorch_ms", ms[kPyTorch]},
          {"main_pass_ms", ms[kMainPass]},
          {"bare_pass_ms", bare_pass_ms},
          {"speedup", ms[kPyTorch] / ms[kOurs]},
          {"over_bare_pass", ms[kMainPass] / bare_pass_ms},
          {"summarise_gb_per_second", static_cast<double>(model.gradients.nbytes()) / ms[kSummarise] / 1e6}};
}

Json run(const std::vector<UpdateDevice>& devices) {
  Json rows = Json::array();
  Json headline;
  for (const Size& size : kSizes) {
    const Model model(size.parameters, kTensors, devices.front().device);
    for (const UpdateDevice& device : devices) {
      const Json row = compare(size, model, device);
      fmt::print(stderr, "update: {:3}M parameters, {} thread(s): {:.2f} times PyTorch's speed, {:.2f} bare passes\n",
                 size.parameters / 1'000'000, device.threads, row["speedup"].get<double>(),
                 row["over_bare_pass"].get<double>());
      if (size.parameters == kHeadlineParameters && device.threads == 1) headline = row;
      rows.push_back(row);
    }
  }
  return {{"update_speedup", headline["speedup"]},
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
    for (const int threads : {1, 2}) devices.push_back(cpu_update_device(threads));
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
