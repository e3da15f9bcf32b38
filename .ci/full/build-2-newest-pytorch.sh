#!/usr/bin/env bash
# Builds against what `pip install torch` gives, as on a machine with no CUDA toolkit, and runs the shipped suite.
# With a toolkit, it then links a program with the NCCL back end, and runs that on the CPU.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"
require_system_compiler

version="$NEWEST_PYTORCH"
bash .ci/gpu.sh --prepare >/dev/null
install_packages ".deps-pip-$version" "torch==$version" numpy
torch_prefix="$(".deps-pip-$version/bin/python" -W ignore -c 'import torch; print(torch.utils.cmake_prefix_path)')"
# Not a unity build, so that a file which leans on another's includes shows up. Optimising would only make it slower.
cmake -S . -B "build-pip-$version" -G Ninja --log-level=ERROR -DMISSTEP_BUILD_TESTS=OFF -DMISSTEP_NVCC=OFF \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-DNDEBUG -DCMAKE_PREFIX_PATH="$PWD/.deps-small;$torch_prefix"
cmake --build "build-pip-$version" --parallel "$JOBS" --target misstep misstep-worker

require_loads_from "build-pip-$version/bin/misstep-worker" libtorch_cpu.so ".deps-pip-$version"
require_gpu_refused "build-pip-$version" "built without CUDA"
run_shipped_suite "build-pip-$version"

require_nvcc_13
with_cuda="build-pip-$version-cuda"
configure_build "$with_cuda" -DMISSTEP_CUDA=ON -DMISSTEP_BUILD_TESTS=OFF -DCMAKE_CUDA_ARCHITECTURES=90 \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-DNDEBUG -DCMAKE_PREFIX_PATH="$PWD/.deps-small;$torch_prefix"
cmake --build "$with_cuda" --parallel "$JOBS" --target misstep-train-text
program="$with_cuda/bin/misstep-train-text"
require_loads_from "$program" libtorch_cuda.so ".deps-pip-$version"
[[ "$(nm --demangle --undefined-only "$program")" == *nccl2::ProcessGroupNCCL* ]] || fail "$program has no NCCL back end"
rm -rf "$with_cuda/checkpoints"
"$program" README.md --checkpoints "$with_cuda/checkpoints" | tail -n 1
