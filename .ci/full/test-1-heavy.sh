#!/usr/bin/env bash
# The pytest tests that are too heavy for CI, on the build in build/, with the real frameworks and a browser.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"

# Only a CI machine is ours to install system packages on. Elsewhere the browser's tests say that they were skipped.
install_browser() {
  [ -n "${CI:-}" ] && [ "$EUID" -eq 0 ] && ! type -P chromium >/dev/null && type -P apt-get >/dev/null || return 0
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
}

bash .ci/frameworks.sh
install_browser
pytest -n "$JOBS" --dist worksteal -m full --ignore tests/install
