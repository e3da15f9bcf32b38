"""What the trainer library's watch and its tracer cost, on 3.2M parameters."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

WORKLOADS = {
    "lm": {"model": "lm", "width": 256, "depth": 4, "length": 64, "batch_size": 8, "samples": 8 * 96},
    "mlp": {"model": "mlp", "width": 1024, "depth": 4, "batch_size": 64, "samples": 64 * 400},
}


def ratios_to_first(*commands: list[str]) -> list[float]:
    """The loops take turns window by window, so that the machine's speed cancels out."""
    loops = [subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for c in commands]
    for loop in loops:
        loop.stdout.readline()  # The first window includes the set-up.

    def turn(loop: subprocess.Popen) -> str:
        print(file=loop.stdin, flush=True)
        return loop.stdout.readline()

    windows = []
    while all(lines := [turn(loop) for loop in loops]):
        windows.append([float(line) / float(lines[0]) for line in lines[1:]])
    for loop in loops:
        loop.communicate()
        assert loop.returncode == 0
    return [median(column) for column in zip(*windows, strict=True)]


def measure(build: Path) -> dict:
    program = str(build / "benchmarks/misstep_loop_benchmark")
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, workload in WORKLOADS.items():
            scenario = json.dumps({"workload": workload, "trainer": {"accumulation": 4}})
            plain = [program, "trainer", scenario]
            (figures[f"libtorch_watch_{name}"],) = ratios_to_first(plain, ["env", f"MISSTEP_WATCH={folder}", *plain])
            short = json.dumps({"workload": {**workload, "samples": workload["batch_size"] * 16}})
            traced, anomaly = ratios_to_first(*([program, mode, short] for mode in ("bare", "traced", "anomaly")))
            figures[f"libtorch_tracer_{name}"], figures[f"libtorch_anomaly_mode_{name}"] = traced, anomaly
    return figures
