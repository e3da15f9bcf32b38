#!/usr/bin/env bash
# Installs the frameworks into .deps-frameworks/, on top of the PyTorch in .deps/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source .ci/common.sh

add_packages .deps-frameworks pip
python=.deps-frameworks/bin/python
packages="$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
# PyPI's builds of these two load only beside PyPI's PyTorch, and conda's would bring Kaldi and FFmpeg along.
for pin in torchaudio=2.10.0 torchvision=0.25.0; do
  [ ! -f .deps/pyvenv.cfg ] && [ ! -d "$packages/${pin%=*}" ] || continue
  scratch="$(mktemp -d)"
  "$(conda_tool)" create --quiet --yes --no-deps --override-channels --channel conda-forge --prefix "$scratch/one" \
    "$pin=cpu_py312*" >/dev/null
  cp -r "$scratch/one/lib/python3.12/site-packages/${pin%=*}"* "$packages"
  rm -rf "$scratch"
done
add_packages .deps-frameworks --requirement .ci/frameworks.txt
# They are kept apart, as Accelerate would import a DeepSpeed that it found.
[ -d .deps-frameworks/scalers ] || DS_BUILD_OPS=0 DS_ACCELERATOR=cpu add_packages .deps-frameworks --no-deps \
  --no-build-isolation --target .deps-frameworks/scalers deepspeed==0.19.6 megatron-core==0.21.0 ||
  echo "DeepSpeed and Megatron did not install, so their tests will be skipped."
