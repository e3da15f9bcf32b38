// RecordFunction has one more member without NDEBUG, so CMakeLists.txt defines that for this file, as LibTorch's
// packages do.

#include "harness/probe/whole_run/layer_modes.h"

#include <ATen/record_function.h>

#include <memory>
#include <string_view>

namespace misstep::probe {
namespace {

thread_local LayerModes* current_modes = nullptr;

void note(history::Layers& layers, bool on) {
  const history::Layers seen = on ? history::Layers::on : history::Layers::off;
  layers = layers == history::Layers::absent || layers == seen ? seen : history::Layers::mixed;
}

std::unique_ptr<at::ObserverContext> see(const at::RecordFunction& call) {
  if (current_modes == nullptr) return nullptr;
  std::string_view name = call.name();
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto arguments = call.inputs();
  const bool is_dropout = name == "aten::dropout" || name == "aten::feature_dropout" || name == "aten::alpha_dropout" ||
                          name == "aten::feature_alpha_dropout";
  // They take (input, p, train), and (input, weight, bias, running_mean, running_var, training, ...).
  if (is_dropout && arguments[1].toDouble() > 0) note(current_modes->dropout, arguments[2].toBool());
  if (name == "aten::batch_norm" && arguments[3].isTensor() && arguments[3].toTensor().defined())
    note(current_modes->batch_norm, arguments[5].toBool());
  return nullptr;
}

}  // namespace

LayerModes::LayerModes()
    : callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(see).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {
  current_modes = this;
}

LayerModes::~LayerModes() {
  at::removeCallback(callback_);
  current_modes = nullptr;
}

}  // namespace misstep::probe
