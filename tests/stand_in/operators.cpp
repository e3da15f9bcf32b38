// Memory and views are the device's own. Every other operator runs on the CPU, on copies, with a GPU's habits added.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cmath>
#include <cstring>
#include <random>
#include <span>
#include <string_view>

#include "tests/stand_in/device.h"

namespace misstep::stand_in {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

/// The same memory as a host tensor, which keeps it alive.
at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void* /*data*/) {},
      at::TensorOptions(tensor.dtype()));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(sizes, &allocator(), kKeys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator(), kKeys, c10::dtype_or_default(type));
}

void grow(const at::Tensor& tensor, at::IntArrayRef sizes) {
  const c10::DeviceGuard on_device(tensor.device());
  const c10::Storage& storage = tensor.storage();
  const std::size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), tensor.storage_offset());
  if (bytes > storage.nbytes()) {
    c10::DataPtr larger = allocator().allocate(bytes);
    if (storage.nbytes() > 0) std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != sizes) grow(tensor, sizes);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

at::Tensor copy_across(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  if (to.numel() > 0) on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return copy_across(from, to.resize_(from.sizes()), false);
}

at::Scalar read_scalar(const at::Tensor& tensor) {
  TORCH_CHECK(!standin_is_capturing(), "operation not permitted when stream is capturing");
  return on_host(tensor).item();
}

template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isTensorList()) for_each_tensor(value.toListRef(), visit);
  }
}

/// As CUDA does, it takes from the host only single numbers, and the indices of `tensor[indices]`.
c10::Device common_device(std::string_view name, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> common;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.is_cpu() && tensor.dim() == 0) return;
    TORCH_CHECK(tensor.device() == common.value_or(tensor.device()),
                "Expected all tensors to be on the same device, but found ", *common, " and ", tensor.device(), " in ",
                name);
    common = tensor.device();
  });
  return common.value_or(c10::Device(kType));
}

/// Keeps the 10 bits of a float's mantissa that TF32 has.
void round_to_tf32(c10::IValue& value) {
  if (!value.isTensor() || value.toTensor().scalar_type() != at::kFloat) return;
  const at::Tensor rounded = value.toTensor().clone();
  on_host(rounded).view(at::kInt).bitwise_and_(-(1 << 13));
  value = rounded;
}

/// Moves some elements by their last bit, as sums do that atomics take in any order.
void add_noise(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat || !tensor.is_contiguous()) return;
  std::minstd_rand random(std::random_device{}());
  for (float& value : std::span(tensor.data_ptr<float>(), tensor.numel())) {
    if (value != 0 && std::isfinite(value) && random() % 2 == 0) value = std::nextafter(value, 0.0F);
  }
}

void swap_states(const at::Generator& left, const at::Generator& right) {
  auto* first = left.get<at::CPUGeneratorImpl>();
  auto* second = right.get<at::CPUGeneratorImpl>();
  const at::mt19937 engine = first->engine();
  first->set_engine(second->engine());
  second->set_engine(engine);
  // A normal draw leaves a spare one behind, which must not pass from one generator to the other.
  first->set_next_float_normal_sample(std::nullopt);
  first->set_next_double_normal_sample(std::nullopt);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const std::size_t count = op.schema().arguments().size();
  const c10::Device device = common_device(name, torch::jit::last(*stack, count));
  if (name == "aten::mm" && at::globalContext().allowTF32CuBLAS()) {
    for (std::size_t factor = 0; factor < 2; ++factor) round_to_tf32((*stack)[stack->size() - count + factor]);
  }
  // It writes the running statistics, though its schema does not say so, and copies of them would not come back.
  if (name == "aten::native_batch_norm") {
    for (c10::IValue& statistic : std::span(*stack).last(count).subspan(3, 2)) {
      if (statistic.isTensor() && statistic.toTensor().defined()) statistic = on_host(statistic.toTensor());
    }
  }
  const auto swap_generators = [&] {
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      swap_states(at::detail::getDefaultCPUGenerator(), generator(device.index()));
    }
  };
  swap_generators();
  const auto swap_back = c10::make_scope_exit(swap_generators);
  at::native::cpu_fallback(op, stack);
  // On CUDA, the first has a deterministic form that it uses on request, and the second has none.
  if ((name.starts_with("aten::index_add") && !at::globalContext().deterministicAlgorithms()) ||
      name == "aten::_adaptive_avg_pool2d_backward") {
    for_each_tensor(torch::jit::last(*stack, op.schema().returns().size()), add_noise);
  }
}

/// Gloo works on the tensors' own memory, as NCCL would.
void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto moved = [](const c10::IValue& tensors) {
    c10::List<at::Tensor> aliases;
    for (const c10::IValue& tensor : tensors.toListRef()) aliases.push_back(on_host(tensor.toTensor()));
    return aliases;
  };
  for (c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    if (value.isTensor()) {
      value = on_host(value.toTensor());
    } else if (value.isTensorList()) {
      value = moved(value);
    } else if (value.isList()) {
      c10::List<c10::List<at::Tensor>> lists;
      for (const c10::IValue& tensors : value.toListRef()) lists.push_back(moved(tensors));
      value = lists;
    }
  }
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("_copy_from", copy_across);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return true; });
  // The generic form calls the CPU's `out=` form, which warns of its own resizing.
  library.impl("mse_loss", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  library.impl("_local_scalar_dense", read_scalar);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, library) {
  for (const char* name : {"allreduce_", "broadcast_", "allgather_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1,
                   m){KERNEL_PRIVATEUSEONE(linear, lower_precision_fp) KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
                          KERNEL_PRIVATEUSEONE(layer_norm, fp32) KERNEL_PRIVATEUSEONE(mse_loss, fp32)
                              KERNEL_PRIVATEUSEONE(nll_loss, fp32)}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace misstep::stand_in
