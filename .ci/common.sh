# Shared by ./dev and the scripts under .ci/. They run from the checkout's root.

JOBS="${JOBS:-$(nproc)}"
# Paths relative to the checkout let ccache serve a second clone too.
export CCACHE_BASEDIR="$PWD" CCACHE_NOHASHDIR=1
# The tests start Python thousands of times, and each start would compile misstep anew.
unset PYTHONDONTWRITEBYTECODE

refuse() {
  echo "error: $*" >&2
  exit 2
}

conda_tool() { type -P micromamba || type -P mamba || type -P conda || type -P "${MAMBA_EXE:-${CONDA_EXE:-}}"; }

# install_environment FILE PREFIX: does nothing if PREFIX was made from FILE as it is now, in this place.
install_environment() {
  local file="$1" prefix="$PWD/$2" tool stamp
  stamp="$(cat "$file"; echo "$prefix")"
  [ "$(cat "$prefix/.installed-from" 2>/dev/null)" != "$stamp" ] || return 0
  tool="$(conda_tool)" || refuse "$file needs micromamba, mamba or conda, and none of them was found."
  echo "Installing $file into $2/ with $(basename "$tool")."
  rm -rf "$prefix"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env create --quiet --prefix "$prefix" --file "$file" </dev/null
  echo "$stamp" >"$prefix/.installed-from"
}

# Makes .deps/ a virtual environment with pip's PyTorch, and brings it up to date. The compiler is the machine's own.
install_virtual_environment() {
  local stamp compiler="${CXX:-g++}"
  stamp="$(cat .ci/requirements.txt environment.yml; echo "$PWD")"
  [ "$(cat .deps/.installed-with-pip 2>/dev/null)" != "$stamp" ] || return 0
  python3 -c 'import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    refuse "./dev needs micromamba, mamba or conda, or else python3 3.11 or later with venv (Debian: python3-venv)."
  [ "$("$compiler" -dumpversion 2>/dev/null | cut -d. -f1)" -ge 12 ] 2>/dev/null ||
    refuse "./dev needs micromamba, mamba or conda, or else g++ 12 or later. CXX can name another compiler."
  echo "Installing .ci/requirements.txt into the virtual environment .deps/ with pip."
  # A virtual environment does not survive a move.
  grep -qsF "$PWD/.deps/bin/python" .deps/bin/pip || { rm -rf .deps; python3 -m venv .deps; }
  .deps/bin/python -m pip install --quiet --requirement .ci/requirements.txt
  .deps/bin/python cmake/fetch_libraries.py .deps
  echo "$stamp" >.deps/.installed-with-pip
}

# Fills .deps/ with conda if there is one, and otherwise with pip. Once made, it stays of its kind while it can.
install_dependencies() {
  if [ -f .deps/pyvenv.cfg ]; then
    install_virtual_environment
  elif conda_tool >/dev/null || [ "$(cat .deps/.installed-from 2>/dev/null)" = "$(cat environment.yml; echo "$PWD/.deps")" ]; then
    install_environment environment.yml .deps
  else
    install_virtual_environment
  fi
}

# add_packages PREFIX PIP_ARGUMENT...: makes a virtual environment that has these beside the packages in .deps/.
add_packages() {
  local where='import sysconfig; print(sysconfig.get_path("purelib"))'
  if [ ! -x "$1/bin/python" ]; then
    echo "Making the virtual environment $1/."
    .deps/bin/python -m venv --system-site-packages "$1"
  fi
  [ ! -f .deps/pyvenv.cfg ] || .deps/bin/python -c "$where" >"$("$1/bin/python" -c "$where")/deps.pth"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
}

# configure_build FOLDER CMAKE_ARGUMENT...
# A unity build parses LibTorch's headers once for each library and not once for each file.
configure_build() {
  cmake -S . -B "$1" -G Ninja --log-level=ERROR -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "${@:2}"
}
