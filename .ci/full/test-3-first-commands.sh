#!/usr/bin/env bash
# What a newcomer runs first: the demo, and then `misstep test` on a script that ships.
source "$(dirname "${BASH_SOURCE[0]}")/common.bash"

./dev demo || fail "./dev demo exited with $?"
script=scenarios/scripts/skip-keeps-graph/repaired.py
build/bin/misstep test --jobs "$JOBS" -- python "$script" || fail "misstep test exited with $? on $script"
