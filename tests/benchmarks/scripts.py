"""What the Python probe costs a script, and what forking its cases saves."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TIMED = Path(__file__).with_name("timed_script.py")
SMALL = Path(__file__).parents[1] / "scripts/sound/accumulate_by_index.py"


def window_seconds(prefix, model, accumulation):
    with tempfile.TemporaryDirectory() as folder:
        command = [*prefix, sys.executable, TIMED, model, str(accumulation), folder]
        subprocess.run(command, env=os.environ | {"MISSTEP_UNGUARDED": folder}, stdout=subprocess.DEVNULL, check=True)
        # The clean run's file is the longest. The first window includes the set-up.
        return median(map(float, max((path.read_text().split() for path in Path(folder).iterdir()), key=len)[1:]))


def overhead(misstep, model, accumulation, rounds):
    """Short batches are at the mercy of the machine's moods, so each side gets its best of several rounds."""
    sides = ([misstep, "test", "--case", "clean", "--"], [])
    seconds = [[window_seconds(side, model, accumulation) for side in sides] for _ in range(rounds)]
    probed, plain = map(min, zip(*seconds, strict=True))
    return probed / plain


def standard_set(misstep, *options):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [misstep, "test", *options, "--report", f"{folder}/report.json", "--", sys.executable, SMALL]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start, len(json.loads(Path(folder, "report.json").read_text())["scenarios"])


def measure(build):
    misstep = build / "bin/misstep"
    figures = {}
    for key, model, accumulation in (("", "lm", 4), ("_lm_every_batch", "lm", 1), ("_mlp", "mlp", 4)):
        figures["probe_overhead" + key] = overhead(misstep, model, accumulation, rounds=3 if model == "mlp" else 1)
    forked, cases = standard_set(misstep)
    fresh, _ = standard_set(misstep, "--fresh")
    return figures | {"standard_cases": cases, "standard_set_seconds": forked, "fork_speedup": fresh / forked}
