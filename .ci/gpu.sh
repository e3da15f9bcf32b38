#!/usr/bin/env bash
# ./dev gpu: builds and runs the GPU tests and benchmarks with what a GPU machine has, and installs nothing.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source .ci/common.sh

# The most telling first.
STAGES=(kernels trainer scripts bench sanitizer)
# A GPU machine may end a command after 10 minutes, and be had for 45 in all.
STAGE_SECONDS="${STAGE_SECONDS:-530}"
export MISSTEP_BUILD=build-gpu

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

usage() { refuse "usage: ./dev gpu [--only STAGE]... [--out DIR], or ./dev gpu --prepare. The stages: ${STAGES[*]}"; }

if [ "$*" = --prepare ]; then
  gather_small_libraries
  echo "Copy .deps-small/ ($(du -sm .deps-small | cut -f1) MB) to the GPU machine with the checkout, and run ./dev gpu."
  exit
fi
chosen=()
out="$MISSTEP_BUILD/results"
while [ "$#" -gt 0 ]; do
  case "$1" in
    --only) [[ "${2:-}" =~ ^[a-z]+$ && " ${STAGES[*]} " == *" $2 "* ]] || usage; chosen+=("$2") ;;
    --out) [ -n "${2:-}" ] || usage; out="$2" ;;
    *) usage ;;
  esac
  shift 2
done
[ "${#chosen[@]}" -gt 0 ] || chosen=("${STAGES[@]}")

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
print("PyTorch", torch.__version__, "on", ", ".join(map(torch.cuda.get_device_name, gpus)) or "NO GPU")
')" || refuse "./dev gpu needs PyTorch in $(type -P python3)."
{ read -r torch_prefix; read -r gpus; read -r architectures; read -r machine; } <<<"$facts"
mkdir -p -- "$out"
export PYTHONUNBUFFERED=1

failures=0
note() { echo "$stage: $*" | tee -a "$out/summary.txt"; }

# step NAME COMMAND...: time on a GPU machine is scarce, so a step that fails does not keep the later ones from running.
step() {
  local began="$SECONDS" status=124 verdict=passed
  if [ "$SECONDS" -lt "$deadline" ]; then
    status=0
    timeout --kill-after=10 "$((deadline - SECONDS))" "${@:2}" </dev/null 2>&1 | tee -a "$out/$stage.log" || status=$?
  fi
  if [ "$status" -ne 0 ]; then
    failures=$((failures + 1))
    if [ "$SECONDS" -ge "$deadline" ]; then verdict="OUT OF TIME"; else verdict=FAILED; fi
  fi
  note "$1: $verdict, $((SECONDS - began)) s"
  last_status="$status"
}

step_on_gpu() { if [ "$gpus" -gt 0 ]; then step "$@"; else note "$1: not run, as there is no GPU"; fi; }

# built TARGET...: goes on from whatever an earlier stage has built.
built() {
  if [ ! -f "$MISSTEP_BUILD/build.ninja" ]; then
    step configure bash -c 'source .ci/common.sh; configure_build "$@"' - "$MISSTEP_BUILD" -DMISSTEP_CUDA=ON \
      -DCMAKE_CUDA_ARCHITECTURES="$architectures" -DCMAKE_PREFIX_PATH="$PWD/.deps-small" -DTorch_DIR="$torch_prefix/Torch"
    [ "$last_status" -eq 0 ] || return 1
  fi
  step build cmake --build "$MISSTEP_BUILD" --parallel "$JOBS" --target "$@"
  [ "$last_status" -eq 0 ]
}

# Most of a test's time goes on starting CUDA, which processes can do side by side.
pytest_on_cuda=(python3 -m pytest --verbose -k 'cuda and not standin')
! python3 -c 'import xdist' 2>/dev/null || pytest_on_cuda+=(--numprocesses $(((JOBS + 1) / 2)))
without=""
[ "$gpus" -gt 0 ] || without=", less those that need a GPU"
kernel_tests=("$MISSTEP_BUILD/tests/misstep_kernels_test" '--gtest_filter=Gpu*/cuda')
script_tests=(tests/gpu/test_gpu_scripts.py tests/gpu/test_gpu_replay.py)

stage_kernels() {
  built misstep_kernels_test || return 0
  step_on_gpu "the tests find the GPU" bash -c '"$@" --gtest_list_tests | grep -c /cuda' - "${kernel_tests[@]}"
  step_on_gpu "kernel tests" env RC_PARAMS=seed=1 "${kernel_tests[@]}"
}

stage_trainer() {
  built misstep misstep-worker misstep-train-text || return 0
  step "trainer tests$without" "${pytest_on_cuda[@]}" tests/gpu "${script_tests[@]/#/--ignore=}"
}

stage_scripts() {
  built misstep misstep-worker || return 0
  step "test, watch and replay$without" "${pytest_on_cuda[@]}" "${script_tests[@]}" tests/harness/script/test_script_corpus.py
}

stage_bench() {
  built misstep misstep-worker tests/benchmarks/all || return 0
  # The other benchmarks measure the host.
  step_on_gpu benchmarks python3 tests/benchmarks/run.py --build "$MISSTEP_BUILD" --out "$out/bench.json" --device cuda \
    --only update --only step --only overhead
}

stage_sanitizer() {
  built misstep_kernels_test || return 0
  for tool in memcheck racecheck synccheck initcheck; do
    # A sanitized kernel is many times slower, so each property gets fewer cases.
    step_on_gpu "compute-sanitizer's $tool" env "RC_PARAMS=seed=1 max_success=10" "PATH=$PATH:/usr/local/cuda/bin" \
      compute-sanitizer --tool "$tool" --error-exitcode 1 "${kernel_tests[@]}"
  done
}

# The first stage's time began with this script.
began_stage=0
for stage in "${chosen[@]}"; do
  deadline=$((began_stage + STAGE_SECONDS))
  note "$machine"
  "stage_$stage"
  began_stage="$SECONDS"
done
[ "$gpus" -gt 0 ] || echo "NOTHING RAN ON A GPU: PyTorch finds none here."
echo "The results are in $out/."
[ "$failures" -eq 0 ]
