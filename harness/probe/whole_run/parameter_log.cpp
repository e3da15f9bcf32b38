#include "harness/probe/whole_run/parameter_log.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "harness/probe/gradient_hook.h"

namespace misstep::probe {
namespace {

/// One that has not moved by then is no longer read, as that costs a pass over it.
constexpr std::int64_t kUpdatesFollowed = 64;
constexpr std::size_t kNamesKept = 3;

void count_up(std::int64_t& count, bool happened) {
  count = std::min(count + (happened ? 1 : 0), history::kMostCounted);
}

auto fate_of(const history::Parameters& each) {
  return std::tie(each.precision, each.in_model, each.optimizers, each.listed, each.gradients, each.nonzero, each.calls,
                  each.steps, each.moved, each.zeros);
}

}  // namespace

ParameterLog::ParameterLog(const Subject& subject, at::Device device, MemoryMeter& meter)
    : summariser_(device), meter_(meter) {
  std::unordered_map<const c10::TensorImpl*, Followed*> known;
  const auto entry_of = [&](const at::Tensor& tensor) -> Followed& {
    Followed*& entry = known[tensor.unsafeGetTensorImpl()];
    if (entry == nullptr) {
      entry = &parameters_.emplace_back(Followed{tensor, "#" + std::to_string(parameters_.size())});
      entry->fate.in_model = subject.model_parameters.empty();
    }
    return *entry;
  };
  for (const at::Tensor& tensor : subject.parameters) {
    history::Parameters& fate = entry_of(tensor).fate;
    fate.optimizers = 1;
    ++fate.listed;
  }
  for (const auto& [name, tensor] : subject.model_parameters) {
    if (!tensor.requires_grad()) continue;
    Followed& entry = entry_of(tensor);
    if (!std::exchange(entry.fate.in_model, true)) entry.name = name;
  }
  for (Followed& parameter : parameters_) follow(parameter);
}

ParameterLog::~ParameterLog() {
  for (const Followed& parameter : parameters_) parameter.tensor.remove_hook(parameter.hook);
}

void ParameterLog::follow(Followed& parameter) {
  const history::Summary first = summariser_.of({&parameter.tensor, 1});
  const at::ScalarType type = parameter.tensor.scalar_type();
  parameter.first_digest = first.digest;
  parameter.fate.zeros = first.zero() && parameter.tensor.dim() > 1;
  parameter.fate.precision = type == at::kHalf       ? Precision::fp16
                             : type == at::kBFloat16 ? Precision::bf16
                                                     : Precision::fp32;
  parameter.hook = hook_gradient(parameter.tensor, [this, &parameter](const at::Tensor& gradient) {
    if (!gradient.defined()) return;
    parameter.reached = true;
    if (parameter.fate.nonzero || updates_ >= kUpdatesFollowed) return;
    const MemoryMeter::Aside aside(meter_);
    parameter.fate.nonzero = summariser_.of({&gradient, 1}).norm > 0;
  });
}

void ParameterLog::window_ended(bool applied, double lr) {
  if (!applied || ++updates_ > kUpdatesFollowed) return;
  for (Followed& parameter : parameters_) {
    history::Parameters& fate = parameter.fate;
    const bool reached = std::exchange(parameter.reached, false);
    if (!parameter.tensor.requires_grad()) continue;
    count_up(fate.gradients, reached);
    count_up(fate.calls, fate.optimizers > 0);
    count_up(fate.steps, fate.optimizers > 0 && reached && fate.nonzero && lr > 0);
    fate.moved = fate.moved || summariser_.of({&parameter.tensor, 1}).digest != parameter.first_digest;
  }
}

std::vector<history::Parameters> ParameterLog::groups() const {
  std::vector<history::Parameters> groups;
  if (updates_ == 0) return groups;
  for (const Followed& parameter : parameters_) {
    if (!parameter.tensor.requires_grad()) continue;
    auto group = std::ranges::find(groups, fate_of(parameter.fate), fate_of);
    if (group == groups.end()) group = groups.insert(group, parameter.fate);
    ++group->count;
    if (group->names.size() < kNamesKept) group->names.push_back(parameter.name);
  }
  return groups;
}

std::vector<std::size_t> ParameterLog::starved() const {
  std::vector<std::size_t> places;
  for (std::size_t place = 0; place < parameters_.size() && updates_ > 0; ++place) {
    const history::Parameters& fate = parameters_[place].fate;
    if (!parameters_[place].tensor.requires_grad()) continue;
    if (fate.listed == 1 && fate.in_model && fate.gradients == 0 && !fate.moved) places.push_back(place);
  }
  return places;
}

}  // namespace misstep::probe
