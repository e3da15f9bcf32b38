#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace misstep::probe {

/// Also on a parameter that is frozen for now, which `register_hook` refuses.
template <typename Hook>
unsigned hook_gradient(const at::Tensor& parameter, Hook&& hook) {
  const bool is_frozen = !parameter.requires_grad();
  if (is_frozen) parameter.set_requires_grad(true);
  const unsigned handle = parameter.register_hook(std::forward<Hook>(hook));
  if (is_frozen) parameter.set_requires_grad(false);
  return handle;
}

}  // namespace misstep::probe
