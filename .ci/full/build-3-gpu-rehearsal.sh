#!/usr/bin/env bash
# Runs ./dev gpu with what a GPU machine has: pip's PyTorch, the system's g++ and nvcc, and nothing from .deps/.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"
require_system_compiler
require_nvcc_13

environment=.deps-pip-2.11.0
./dev gpu --prepare
install_packages "$environment" torch==2.11.0 cmake==4.5.1 ninja==1.13.2 pytest==9.1.1 pytest-xdist==3.9.0 \
  scikit-learn==1.9.1 safetensors==0.8.0
results=build-gpu/rehearsal
rm -rf "$results"
# ccache changes nothing but the time that the rehearsal takes. A GPU machine has more cores to build with.
CMAKE_CXX_COMPILER_LAUNCHER="$(type -P ccache)" PATH="$PWD/$environment/bin:$PATH_WITHOUT_DEPS" STAGE_SECONDS=1800 \
  ./dev gpu --out "$results"
[ "$(grep -c ': build: passed' "$results/summary.txt")" -eq 5 ] || fail "not every stage has left its results"

require_loads_from build-gpu/bin/misstep-worker libtorch_cuda.so "$environment"
if ldd build-gpu/bin/* build-gpu/tests/misstep_kernels_test | grep -F "$PWD/.deps/"; then
  fail "the build leans on .deps/, which a GPU machine does not have"
fi
require_gpu_refused build-gpu "no GPU was found"
run_shipped_suite build-gpu
