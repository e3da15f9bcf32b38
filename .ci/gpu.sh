#!/usr/bin/env bash
# ./dev gpu: builds and runs the GPU tests and benchmarks with what a GPU machine has, and installs nothing.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source .ci/common.sh

# Copies every library but LibTorch from .deps/ into .deps-small/, which works wherever it is moved. They ask no more of
# the C++ runtime than g++ 11 provides, so none is copied.
gather_small_libraries() {
  install_dependencies
  ! cmp -s environment.yml .deps-small/.gathered-from || return 0
  rm -rf .deps-small
  mkdir .deps-small
  (
    cd .deps
    # Links are followed, because not every way of copying a folder keeps them.
    cp --recursive --dereference --parents --preserve=timestamps --target-directory ../.deps-small \
      include/{CLI,fmt,gmock,gtest,hwy,nlohmann,rapidcheck,rapidcheck.h,rapidjson,zconf.h,zlib.h} lib/libz.so{,.1} \
      lib/lib{fmt,gmock,gmock_main,gtest,gtest_main,hwy}.so.* lib/libhwy_{contrib,test}.so.*.* lib/librapidcheck.so \
      lib/cmake/{fmt,GTest,hwy} share/cmake/{CLI11,nlohmann_json} share/rapidcheck
  )
  cp environment.yml .deps-small/.gathered-from
}

case "$*" in
  "") ;;
  --prepare)
    gather_small_libraries
    echo "Copy .deps-small/ ($(du -sm .deps-small | cut -f1) MB) to the GPU machine with the checkout, and run ./dev gpu."
    exit
    ;;
  *) refuse "usage: ./dev gpu [--prepare]" ;;
esac

cmp -s environment.yml .deps-small/.gathered-from ||
  refuse ".deps-small/ is missing or out of date. Make it with ./dev gpu --prepare on a machine that reaches conda-forge, and copy it here."
for tool in cmake ninja python3; do
  type -P "$tool" >/dev/null || refuse "./dev gpu needs $tool on PATH."
done
python3 -c 'import pytest' || refuse "./dev gpu needs pytest in $(type -P python3)."
facts="$(python3 -c '
import torch
gpus = range(torch.cuda.device_count())
print(torch.utils.cmake_prefix_path)
print(len(gpus))
print(";".join(sorted({"%d%d" % torch.cuda.get_device_capability(gpu) for gpu in gpus})) or 90)
')" || refuse "./dev gpu needs PyTorch in $(type -P python3)."
{ read -r torch_prefix; read -r gpus; read -r architectures; } <<<"$facts"

export MISSTEP_BUILD=build-gpu
configure_build "$MISSTEP_BUILD" -DMISSTEP_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$architectures" \
  -DCMAKE_PREFIX_PATH="$PWD/.deps-small" -DTorch_DIR="$torch_prefix/Torch"
cmake --build "$MISSTEP_BUILD" --parallel "$JOBS" --target misstep misstep-worker misstep-train-text \
  misstep_kernels_test tests/benchmarks/all

# Time on a GPU machine is scarce, so a step that fails does not keep the later ones from running.
failed=()
ctest --test-dir "$MISSTEP_BUILD/tests/trainer/kernels" --tests-regex '^Gpu' --parallel "$JOBS" --output-on-failure \
  --no-tests=error || failed+=("the kernel tests")
# Most of a test's time goes on starting CUDA, which processes can do side by side.
side_by_side=()
! python3 -c 'import xdist' 2>/dev/null || side_by_side=(--numprocesses $(((JOBS + 1) / 2)))
python3 -m pytest tests/gpu -m "not full" "${side_by_side[@]}" || failed+=(tests/gpu)
if [ "$gpus" -gt 0 ]; then
  # The other benchmarks measure the host.
  python3 tests/benchmarks/run.py --build "$MISSTEP_BUILD" --device cuda --only update --only overhead --only step ||
    failed+=("the benchmarks")
  echo "Ran on $gpus GPU(s) in $SECONDS s."
else
  echo "NOTHING RAN ON A GPU: PyTorch finds none here. The CUDA build linked; its tests and benchmarks were skipped."
fi
for step in "${failed[@]}"; do echo "FAILED: $step" >&2; done
[ "${#failed[@]}" -eq 0 ]
