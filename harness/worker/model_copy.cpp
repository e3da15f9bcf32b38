#include "harness/worker/model_copy.h"

#include "harness/worker/defects/defects.h"
#include "harness/worker/workloads/network.h"

namespace misstep::worker {

std::optional<std::string> find_op_on_model_copy(const Scenario& scenario, const workloads::Task& task,
                                                 const Model& model, const RecordedPass& pass) try {
  const at::Device device = model.parameters[0].tensor.device();
  const auto network = workloads::make_network({scenario.workload, task, scenario.seed, device});
  TensorData data(pass.data);
  // A defect may change the loss, so the copy has a trainer too: one with no state of its own.
  const Policy bare{.optimizer = {.name = OptimizerPolicy::Name::sgd}};
  const auto trainer = defects::make_trainer(scenario.defect, bare, network->model(), data, {});
  Model copy = trainer->model();
  copy.loss = [&](const Batch& batch, ForwardPass& forward) { return trainer->loss_of(batch, forward); };

  const auto copy_values = [](const auto& from, const auto& to) {
    for (std::size_t i = 0; i < from.size(); ++i) to[i].tensor.variable_data().copy_(from[i].tensor.variable_data());
  };
  copy_values(model.parameters, copy.parameters);
  copy_values(model.buffers, copy.buffers);
  const auto culprit = find_culprit(copy, scenario.trainer.precision, pass, {.outputs_must_be_finite = true});
  return culprit && !culprit->op.empty() ? std::optional(culprit->op) : std::nullopt;
} catch (const std::exception&) {
  // Such as a machine without memory for a second model. The run itself is not to suffer for that.
  return std::nullopt;
}

}  // namespace misstep::worker
