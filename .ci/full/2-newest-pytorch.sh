#!/usr/bin/env bash
# Builds against what `pip install torch` gives, as on a machine with no CUDA toolkit, and runs the shipped suite.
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
