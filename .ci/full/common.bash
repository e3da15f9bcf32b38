# Shared by the scripts beside it. Each can be run alone, once ./dev has installed .deps/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source .ci/common.sh

PATH_WITHOUT_DEPS="$(tr : '\n' <<<"$PATH" | grep -v '/\.deps/bin$' | paste -sd:)"
export PATH="$PWD/.deps/bin:$PATH_WITHOUT_DEPS"

OLDEST_PYTORCH=2.6.0
NEWEST_PYTORCH=2.16.0

skip() {
  echo "SKIPPED $(basename "$0"): $*"
  exit 0
}

fail() {
  echo "FAILED $(basename "$0"): $*" >&2
  exit 1
}

# The g++ in .deps/ searches .deps/ by itself, and so would mix the LibTorch there into a build against another.
require_system_compiler() {
  CXX="$(PATH="$PATH_WITHOUT_DEPS" type -P g++)" || skip "the machine has no g++ of its own"
  [ "$("$CXX" -dumpversion | cut -d. -f1)" -ge 12 ] || skip "$CXX is older than g++ 12"
  # Not -DCMAKE_CXX_COMPILER: if that ever changes, CMake starts afresh and forgets every other -D.
  export CXX
}

require_nvcc_13() {
  local version
  version="$(PATH="$PATH:/usr/local/cuda/bin" nvcc --version 2>/dev/null)" || skip "there is no nvcc"
  [[ "$version" == *"release 13."* ]] || skip "nvcc is not of CUDA 13"
}

# install_packages PREFIX REQUIREMENT...: makes a virtual environment that holds them. Two scripts may ask at once.
install_packages() (
  exec 9>"$1.lock"
  flock 9
  [ -x "$1/bin/python" ] || { echo "Installing ${*:2} into $1/ with pip."; python -m venv "$1"; }
  "$1/bin/python" -m pip install --quiet "${@:2}"
)

# require_loads_from PROGRAM LIBRARY PREFIX: with several LibTorches about, a program could well load the wrong one.
require_loads_from() {
  local found
  found="$(ldd "$1" | awk -v name="$2" '$1 == name { print $3 }')"
  [[ "$found" == "$PWD/$3/"* ]] || fail "$1 should load $2 from $3/, and loads ${found:-none}"
}

# require_gpu_refused BUILD REASON: with no GPU to use, asking for one is bad usage, and a scenario for one is skipped.
require_gpu_refused() {
  local status=0 said
  echo '{"device": "cuda"}' >"$1/needs-gpu.json"
  said="$(CUDA_VISIBLE_DEVICES= "$1/bin/misstep" run --device cuda 2>&1)" || status=$?
  [[ "$status" -eq 2 && "$said" == *"$2"* ]] || fail "--device cuda exited with $status, and said: $said"
  rm -f "$1/needs-gpu-report.json"
  CUDA_VISIBLE_DEVICES= "$1/bin/misstep" run "$1/needs-gpu.json" --report "$1/needs-gpu-report.json" >/dev/null || true
  python - "$1/needs-gpu-report.json" "$2" <<'END' || fail "a scenario for a GPU was not skipped with the reason: $2"
import json, sys
(scenario,) = json.load(open(sys.argv[1]))["scenarios"]
assert scenario["status"] == "skipped" and sys.argv[2] in scenario["problems"][0], scenario
END
}

# run_shipped_suite BUILD: prints the last line if all is well, and otherwise everything.
run_shipped_suite() {
  "$1/bin/misstep" run --jobs "$JOBS" >"$1/suite.log" 2>&1 || { cat "$1/suite.log"; fail "the shipped suite did not pass"; }
  tail -n 1 "$1/suite.log"
}
