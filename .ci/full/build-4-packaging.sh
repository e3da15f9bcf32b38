#!/usr/bin/env bash
# Installs misstep in each way that there is, and uses it with the source moved away.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"
require_system_compiler

for version in "$OLDEST_PYTORCH" "$NEWEST_PYTORCH"; do install_packages ".deps-pip-$version" "torch==$version" numpy; done
if conda_tool >/dev/null; then bash .ci/wheel.sh; fi
pytest tests/install
