#!/usr/bin/env bash
# Links the CUDA build against conda-forge's LibTorch, and runs that binary on the CPU.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"
require_system_compiler
require_nvcc_13
conda_tool >/dev/null || skip "there is no conda tool"

bash .ci/gpu.sh --prepare >/dev/null
# conda offers CUDA packages only where it finds a driver, or is told that there is one.
CONDA_OVERRIDE_CUDA=13.0 install_environment .ci/full/environment-cuda.yml .deps-cuda
configure_build build-cuda -DMISSTEP_CUDA=ON -DMISSTEP_BUILD_TESTS=OFF -DCMAKE_CUDA_ARCHITECTURES=90 \
  -DCMAKE_PREFIX_PATH="$PWD/.deps-small;$PWD/.deps-cuda"
cmake --build build-cuda --parallel "$JOBS" --target misstep misstep-worker

require_loads_from build-cuda/bin/misstep-worker libtorch_cuda.so .deps-cuda
require_gpu_refused build-cuda "no GPU was found"
run_shipped_suite build-cuda
