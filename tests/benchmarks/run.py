"""Runs the benchmarks, and writes their ratios to BUILD/bench.json. docs/performance.md explains each.

Every ratio compares things that ran in turn within this one run, so that the machine's speed cancels out.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

PYTHON_LOOP = Path(__file__).with_name("python_loop.py")
ENDLESS_LOOP = Path(__file__).with_name("endless_loop.py")
ROUNDS = 5
# Each is a file beside this one, with a function `measure`.
MODULES = ["scripts", "watch", "native_watch", "protect", "explore", "page", "real_model"]

# Both have 3.2M parameters.
LM = {"model": "lm", "width": 256, "depth": 4, "length": 64, "batch_size": 8}
MLP = {"model": "mlp", "width": 1024, "depth": 4, "batch_size": 64}


def output_of(*command):
    return subprocess.check_output(list(map(str, command)), stdin=subprocess.DEVNULL, text=True)


def seconds_of(*command):
    start = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - start


def in_turns(*commands):
    """Each window's seconds in each loop. The loops take turns window by window, so they share the machine's moods."""
    loops = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    for loop in loops:
        loop.stdout.readline()  # The first window includes the set-up.

    def turn(loop):
        print(file=loop.stdin, flush=True)
        return loop.stdout.readline()

    windows = []
    while all(lines := [turn(loop) for loop in loops]):
        windows.append([float(line) for line in lines])
    for loop in loops:
        loop.communicate()
        assert loop.returncode == 0
    return windows


class Benchmarks:
    def __init__(self, build, device, scratch):
        self.build, self.device, self.scratch = build, device, scratch
        self.misstep = build / "bin/misstep"

    def scenario(self, workload, batches, **trainer):
        workload = {**workload, "samples": batches * workload["batch_size"]}
        return {"device": self.device, "rerun": False, "workload": workload, "trainer": trainer}

    def loop(self, mode, scenario):
        if mode == "python":
            return [sys.executable, PYTHON_LOOP, json.dumps(scenario)]
        return [self.build / "benchmarks/misstep_loop_benchmark", mode, json.dumps(scenario)]

    def paired(self, first, second, scenario):
        """The median ratio of two loops' windows, and the second's median seconds."""
        windows = [w for _ in range(ROUNDS) for w in in_turns(self.loop(first, scenario), self.loop(second, scenario))]
        return median(a / b for a, b in windows), median(b for _, b in windows)

    def run_suite(self, scenarios, *arguments):
        paths = [self.scratch / f"{index}.json" for index in range(len(scenarios))]
        for path, scenario in zip(paths, scenarios, strict=True):
            path.write_text(json.dumps(scenario))
        report = self.scratch / "report.json"
        seconds = seconds_of(self.misstep, "run", *paths, "--jobs", 1, "--report", report, *arguments)
        return seconds, json.loads(report.read_text())["scenarios"]

    def update(self):
        return json.loads(output_of(self.build / "benchmarks/misstep_update_benchmark", "--device", self.device))

    def overhead(self):
        figures = {}
        for suffix, workload, batches in (("", LM, 24), ("_mlp", MLP, 96)):
            scenario = self.scenario(workload, batches, accumulation=4)
            bare, whole = [], []
            for _ in range(ROUNDS):
                bare.append(sum(map(float, output_of(*self.loop("bare", scenario)).split())))
                # The small scenario in front pays for loading LibTorch, which the loop's own clock leaves out too.
                whole.append(self.run_suite([{"rerun": False}, scenario])[1][1]["seconds"])
            figures[f"scenario_over_bare{suffix}"] = min(whole) / min(bare)
            figures[f"recording_overhead{suffix}"], seconds = self.paired("probed", "trainer", scenario)
            figures[f"batch_ms{suffix}"] = seconds / 4 * 1000
        return figures

    def step(self):
        figures = {}
        # fp16 matrix products on a CPU without hardware for them are many times slower.
        for precision, workload in (
            ("fp32", LM),
            ("fp16", LM if self.device == "cuda" else LM | {"width": 64, "batch_size": 4}),
        ):
            scenario = self.scenario(workload, 12, precision=precision, scaler={"initial": 1024})
            figures[f"lm_step_over_python_{precision}"] = self.paired("trainer", "python", scenario)[0]
        return figures

    def rate(self):
        count = 200 if self.device == "cpu" else 10
        scenario = {"device": self.device, "rerun": False, "trainer": {"accumulation": 4}}
        ours, python = [], []
        for _ in range(3):
            ours.append(self.run_suite([{**scenario, "seed": seed} for seed in range(count)])[0] / count)
            python.append(seconds_of(sys.executable, PYTHON_LOOP, json.dumps(scenario)))
        hang = {
            **scenario,
            "trainer": {"ranks": 2, "agreement": "implicit"},
            "faults": [{"kind": "nan_loss", "batch": 3, "rank": 1}],
            "expect": {"outcome": "deadlock", "violated": ["no-deadlock"]},
        }
        return {
            "deadlock_command_ms": median(self.run_suite([hang])[0] for _ in range(3)) * 1000,
            "small_scenario_ms": median(ours) * 1000,
            "python_process_ms": median(python) * 1000,
            "rate_over_python": median(python) / median(ours),
        }

    def checker(self):
        def of_trainer(batches):
            return self.scenario({"width": 4, "depth": 1, "batch_size": 1}, batches, accumulation=4)

        def of_script(batches):
            return {"command": [sys.executable, str(ENDLESS_LOOP)], "batches": batches, "timeout": 3000}

        figures = {}
        for key, scenario_of in (("checker", of_trainer), ("script_checker", of_script)):
            short, long = (self.cost_of_checking(scenario_of(batches)) for batches in (10_000, 100_000))
            figures[key] = {10_000: short, 100_000: long}
            figures[f"{key}_time_growth"] = long["seconds"] / short["seconds"]
            figures[f"{key}_memory_growth"] = long["peak_mib"] / short["peak_mib"]
        return figures

    def faults(self):
        """Each fault has an entry and a batch of its own, so that ten times the faults are ten times the batches."""

        def of_trainer(batches):
            return self.scenario({"width": 4, "depth": 1, "batch_size": 1}, batches, accumulation=4)

        def of_script(batches):
            return {"command": [sys.executable, str(ENDLESS_LOOP), "careful"], "batches": batches, "timeout": 3000}

        def seconds(scenario_of, count):
            faults = [{"kind": "nan_loss", "batch": 8 * index + 1} for index in range(count)]
            return self.run_suite([{**scenario_of(8 * count + 16), "faults": faults}])[1][0]["seconds"]

        figures = {}
        for key, scenario_of, few in (("faults", of_trainer, 1000), ("script_faults", of_script, 300)):
            short, long = (min(seconds(scenario_of, count) for _ in range(2)) for count in (few, 10 * few))
            figures[f"{key}_time_growth"] = long / short
            figures[f"{key}_seconds"] = {few: short, 10 * few: long}
        return figures

    def cost_of_checking(self, scenario):
        _, (entry,) = self.run_suite([{**scenario, "device": "cpu"}], "--history", self.scratch)
        command = (self.misstep, "check", entry["history"], "--report", self.scratch / "checked.json")
        runs = [self.cost_of(command) for _ in range(3)]
        return dict(zip(("seconds", "peak_mib"), map(median, zip(*runs, strict=True)), strict=True))

    @staticmethod
    def cost_of(command):
        """The peak comes from /proc, because rusage would count the pages of the Python process that forked it."""
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peak = next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), peak)
                time.sleep(0.005)
        assert process.returncode == 0
        return time.perf_counter() - start, peak


def show(figures, prefix=""):
    for key, value in figures.items():
        if isinstance(value, dict):
            show(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            print(f"  {f'{prefix}{key}':40} {round(value, 3) if isinstance(value, float) else value}", flush=True)


def main():
    names = ["update", "overhead", "step", "rate", "checker", "faults", *MODULES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--out", type=Path, help="the file to write, in place of BUILD/bench.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=names, action="append", help="may be repeated")
    arguments = parser.parse_args()

    # The worker tunes malloc so, and what it is compared with must get the same help.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    figures = {"device": arguments.device}
    path = arguments.out or arguments.build / "bench.json"
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks = Benchmarks(arguments.build.resolve(), arguments.device, Path(scratch))
        for name in arguments.only or names:
            print(f"{name}:", flush=True)
            found = (
                importlib.import_module(name).measure(benchmarks.build)
                if name in MODULES
                else getattr(benchmarks, name)()
            )
            show(found)
            figures |= found
            path.write_text(json.dumps(figures, indent=2) + "\n")
    print(f"The figures are in {path}.")


if __name__ == "__main__":
    main()
