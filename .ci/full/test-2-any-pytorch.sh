#!/usr/bin/env bash
# Tests scripts that run on the oldest and the newest PyTorch that the Python package supports.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"

for version in "$OLDEST_PYTORCH" "$NEWEST_PYTORCH"; do
  install_packages ".deps-pip-$version" "torch==$version" numpy
  echo "PyTorch $version:"
  MISSTEP_TEST_PYTHON="$PWD/.deps-pip-$version/bin/python" pytest -n "$JOBS" -m any_torch
done
