#include "harness/worker/rank.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "harness/probe/probe.h"
#include "harness/worker/defects/defects.h"
#include "harness/worker/probed.h"
#include "harness/worker/workloads/network.h"
#include "trainer/stop_request.h"

namespace misstep::worker {
namespace {

using history::Ending;

at::Device prepare_device(const RankSetup& setup) {
  at::set_num_threads(setup.scenario.threads);
  if (setup.scenario.device == DeviceKind::cpu) return at::kCPU;
  // cuBLAS is deterministic only with a fixed workspace, and reads this when it starts.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  return setup.gpus.device_for(setup.rank);
}

StopReason train(const RankSetup& setup, const workloads::Task& task, at::Device device, Communicator* peers,
                 probe::Probe& probe) {
  const Scenario& scenario = setup.scenario;
  const Workload& workload = scenario.workload;
  const auto network = workloads::make_network({workload, task, scenario.seed, device});
  ProbedData data(task, scenario, probe);
  workloads::ValidationData validation(task, workload);
  const bool is_preempted = std::ranges::count(scenario.faults, FaultKind::preempt, &Fault::kind) > 0;
  ProbedLoop observer(scenario, *network, data, probe);
  std::optional<ProbedCommunicator> communicator;
  if (peers != nullptr) communicator.emplace(*peers, probe);

  const auto trainer = defects::make_trainer(scenario.defect, scenario.trainer, network->model(), data,
                                             {.batch_size = workload.batch_size,
                                              .epochs = workload.epochs,
                                              .seed = scenario.seed,
                                              .shuffle = workload.shuffle,
                                              .checkpoint_folder = setup.checkpoint_folder,
                                              .communicator = communicator ? &*communicator : nullptr,
                                              .observer = &observer,
                                              .bucket_bytes = scenario.bucket_bytes.count,
                                              // Some defects work on the flat buffer itself.
                                              .fused_accumulation = !scenario.defect,
                                              .validation = scenario.evaluates() ? &validation : nullptr,
                                              .stop_request = is_preempted ? &catch_sigterm() : nullptr});
  observer.watch(*trainer);
  probe.resume([&] { return trainer->resume_latest() ? std::optional(trainer->progress().window) : std::nullopt; });
  const StopReason stop = trainer->run();
  if (setup.rank == 0 && task.held_out_samples > 0) {
    probe.evaluate([&] {
      return history::Evaluation{task.held_out_samples, workloads::held_out_accuracy(*network, scenario.trainer)};
    });
  }
  return stop;
}

/// The first line. LibTorch goes on with advice, and with a backtrace that differs from run to run.
std::string cause_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  return text.substr(0, std::min(text.find('\n'), text.find(". ")));
}

}  // namespace

void run_rank(const RankSetup& setup) {
  const Scenario& scenario = setup.scenario;
  const at::Device device = prepare_device(setup);
  const c10::DeviceGuard on_device(device);
  const workloads::Task task = workloads::make_task(scenario.workload, scenario.seed);
  Communicator* peers = scenario.trainer.ranks > 1 ? &setup.connect(device) : nullptr;

  probe::Probe probe(scenario.faults, setup.rank, device, setup.link);
  try {
    const StopReason stop = train(setup, task, device, peers, probe);
    probe.finish(stop == StopReason::none ? Ending::completed : Ending::stopped, std::string(name_of(stop)));
  } catch (const c10::OutOfMemoryError& error) {
    probe.finish(Ending::out_of_memory, cause_of(error));
  } catch (const std::system_error& error) {
    // A full disk is the machine's failure, and says nothing of the loop.
    probe.finish(Ending::error, error.what());
  } catch (const std::exception& error) {
    // The run's folder has a new name in every run, which must not enter the history.
    std::string cause = cause_of(error);
    const std::string folder = (setup.checkpoint_folder / "").string();
    probe.finish(Ending::crashed, cause.starts_with(folder) ? cause.substr(folder.size()) : std::move(cause));
  }
}

}  // namespace misstep::worker
