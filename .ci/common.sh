# Shared by ./dev and the scripts under .ci/. They run from the checkout's root.

JOBS="${JOBS:-$(nproc)}"
# Paths relative to the checkout let ccache serve a second clone too.
export CCACHE_BASEDIR="$PWD" CCACHE_NOHASHDIR=1

# install_environment FILE PREFIX: does nothing if PREFIX was made from FILE as it is now, in this place.
install_environment() {
  local file="$1" prefix="$PWD/$2" tool stamp
  stamp="$(cat "$file"; echo "$prefix")"
  [ "$(cat "$prefix/.installed-from" 2>/dev/null)" != "$stamp" ] || return 0
  if ! tool="$(type -P micromamba || type -P mamba || type -P conda || type -P "${MAMBA_EXE:-${CONDA_EXE:-}}")"; then
    echo "error: ./dev needs micromamba, mamba or conda to install from conda-forge, and found none of them." >&2
    echo "  docs/building.md tells how to build with plain CMake instead." >&2
    exit 2
  fi
  echo "Installing $file into $2/ with $(basename "$tool")."
  rm -rf "$prefix"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env create --quiet --prefix "$prefix" --file "$file" </dev/null
  echo "$stamp" >"$prefix/.installed-from"
}

# configure_build FOLDER CMAKE_ARGUMENT...
# A unity build parses LibTorch's headers once for each library and not once for each file.
configure_build() {
  cmake -S . -B "$1" -G Ninja --log-level=ERROR -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "${@:2}"
}
