"""What `misstep protect` costs a healthy run."""

import json
import os
import statistics
import sys
from pathlib import Path

from watch import LOOP, Loop

PAIRS = 3
TURNS = 20


def overhead(build, model, steps):
    """The two loops take turns, so that both meet the same machine. Times are CPU times."""
    steady = {**os.environ, "MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    ratios = []
    for _ in range(PAIRS):
        plain = Loop(sys.executable, LOOP, model, env=steady)
        protected = Loop(build / "bin/misstep", "protect", "--", sys.executable, LOOP, model, env=steady)
        ratios += [
            protected.seconds_per_step("plain", steps) / plain.seconds_per_step("plain", steps) for _ in range(TURNS)
        ]
        for loop in (plain, protected):
            loop.process.communicate()
    return statistics.median(ratios)


def measure(build: Path) -> dict:
    build = build.resolve()
    return {"protect_overhead": overhead(build, "transformer", 2), "protect_overhead_mlp": overhead(build, "mlp", 8)}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1])), indent=2))
