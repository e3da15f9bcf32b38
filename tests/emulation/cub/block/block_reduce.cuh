#pragma once

// Stands in for CUB's header, and gives no more than its documentation promises.

#include <cuda_runtime.h>

#include <cstring>
#include <utility>

namespace cub {

template <class Value, unsigned kThreads>
class BlockReduce {
 public:
  struct TempStorage {
    Value inputs[kThreads];
  };

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

  /// The result is undefined on every thread but the first, and here it is NaN.
  template <class Operation>
  Value Reduce(Value input, Operation operation) {
    storage_.inputs[threadIdx.x] = input;
    __syncthreads();
    Value result;
    std::memset(static_cast<void*>(&result), 0xff, sizeof result);
    if (threadIdx.x == 0) {
      result = storage_.inputs[0];
      for (unsigned thread = 1; thread < kThreads; ++thread) result = operation(result, storage_.inputs[thread]);
    }
    return result;
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
