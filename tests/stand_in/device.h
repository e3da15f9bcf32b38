#pragma once

// The device "standin": host memory that behaves as a GPU's does where misstep could tell. Autograd gives it threads of
// its own. It has a generator for each index, refuses host tensors, and does not survive a fork. It is no GPU: it has
// no streams, no caching allocator and no numerics of its own.

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>

namespace misstep::stand_in {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

c10::Allocator& allocator();
const at::Generator& generator(c10::DeviceIndex index);

}  // namespace misstep::stand_in

// For ctypes too.
extern "C" {
/// As many as CUDA_VISIBLE_DEVICES lists, and two without it.
int standin_count();
int standin_current();
void standin_select(int index);
/// The first allocation starts it too.
void standin_start();
bool standin_is_started();
bool standin_is_in_bad_fork();
void standin_seed(int index, std::uint64_t seed);
/// Returns the state's size, and copies it unless `to` is null.
std::size_t standin_get_random_state(int index, void* to);
void standin_set_random_state(int index, void* from);
/// As in the capture of a CUDA graph, no value can be read meanwhile.
void standin_set_capturing(bool capturing);
bool standin_is_capturing();
}
