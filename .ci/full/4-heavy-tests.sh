#!/usr/bin/env bash
# The pytest tests that are too heavy for CI, on the build in build/, with the real frameworks and a browser.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"

# .deps-frameworks/ adds the frameworks to the PyTorch in .deps/.
install_frameworks() {
  local python=.deps-frameworks/bin/python packages scratch
  local where='import sysconfig; print(sysconfig.get_path("purelib"))'
  if [ ! -x "$python" ]; then
    echo "Installing the frameworks into .deps-frameworks/ with pip."
    python -m venv --system-site-packages .deps-frameworks
  fi
  packages="$("$python" -c "$where")"
  if [ -f .deps/pyvenv.cfg ]; then
    python -c "$where" >"$packages/deps.pth"
  elif [ ! -d "$packages/torchaudio" ]; then
    # PyPI's torchaudio loads only beside a PyTorch with CUDA, and conda's would bring Kaldi and FFmpeg along.
    scratch="$(mktemp -d)"
    "$(conda_tool)" create --quiet --yes --no-deps --override-channels --channel conda-forge --prefix "$scratch/audio" \
      'torchaudio=2.10.0=cpu_py312*' >/dev/null
    cp -r "$scratch"/audio/lib/python3.12/site-packages/torchaudio* "$packages"
    rm -rf "$scratch"
  fi
  "$python" -m pip install --quiet lightning==2.6.6 accelerate==1.13.0 transformers==5.17.0 speechbrain==1.1.0 \
    'torchaudio==2.10.*'
  # Only their loss scalers are used. They are kept apart, as Accelerate would import a DeepSpeed that it found.
  [ -d .deps-frameworks/scalers ] || DS_BUILD_OPS=0 DS_ACCELERATOR=cpu "$python" -m pip install --quiet --no-deps \
    --no-build-isolation --target .deps-frameworks/scalers deepspeed==0.19.6 megatron-core==0.21.0 ||
    echo "DeepSpeed and Megatron did not install, so the tests of their scalers will be skipped."
}

# Only a CI machine is ours to install system packages on. Elsewhere the browser's tests say that they were skipped.
install_browser() {
  [ -n "${CI:-}" ] && [ "$EUID" -eq 0 ] && ! type -P chromium >/dev/null && type -P apt-get >/dev/null || return 0
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
}

install_frameworks
install_browser
pytest -n "$JOBS" --dist worksteal -m full --ignore tests/install
