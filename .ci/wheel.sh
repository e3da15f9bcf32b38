#!/usr/bin/env bash
# Builds dist/misstep-*-manylinux_2_34_x86_64.whl, which needs no compiler and links no LibTorch.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source .ci/common.sh

install_environment .ci/environment-wheel.yml .deps-wheel
export PATH="$PWD/.deps-wheel/bin:$PATH"
pip install --quiet --disable-pip-version-check --root-user-action ignore auditwheel==6.8.2 patchelf==0.19.3.0

# conda's g++ would write its own folder into every program's search path.
sed -i 's/%{!static:-rpath [^}]*}//' .deps-wheel/lib/gcc/*/*/specs

rm -rf build-wheel/unrepaired dist/misstep-*manylinux*.whl
CXX="$PWD/.deps-wheel/bin/x86_64-conda-linux-gnu-g++" CMAKE_BUILD_PARALLEL_LEVEL="$JOBS" pip wheel . --quiet --disable-pip-version-check \
  --no-deps --wheel-dir build-wheel/unrepaired -C build-dir=build-wheel -C cmake.define.MISSTEP_PORTABLE=ON
LD_LIBRARY_PATH="$PWD/build-wheel/libraries/lib" auditwheel repair --strip --plat manylinux_2_34_x86_64 --wheel-dir dist \
  build-wheel/unrepaired/*.whl
