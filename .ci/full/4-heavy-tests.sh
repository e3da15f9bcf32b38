#!/usr/bin/env bash
# The pytest tests that are too heavy for CI, on the build in build/.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"
pytest -m full
