"""What the Python probe costs a script, and what forking its cases saves."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TIMED = Path(__file__).with_name("timed_script.py")
ROUNDS = 3
SHARDED_BATCHES = 48
SHARDED = Path(__file__).parents[1] / "harness/script/sharded/programs/train.py"
SMALL = Path(__file__).parents[1] / "scripts/sound/accumulate_by_index.py"


def turn(loop):
    """One window's seconds, or None if misstep has ended the run."""
    with contextlib.suppress(ConnectionError):
        loop.write(b"\n")
        if line := loop.readline():
            return float(line)
    return None


def probed(misstep, script, folder, ranks):
    """A sharded model's clean run is over after three windows, so a scenario asks for a longer one."""
    if ranks == 1:
        return [misstep, "test", "--case", "clean", "--", *script]
    scenario = Path(folder, "longer.json")
    scenario.write_text(json.dumps({"command": script, "batches": SHARDED_BATCHES}))
    return [misstep, "run", scenario]


def paired_ratios(misstep, model, accumulation, ranks=1):
    """The plain script and the probed one take turns window by window, so they share the machine's moods."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)] * (ranks > 1)
    with tempfile.TemporaryDirectory() as folder:
        address, processes, loops = f"{folder}/turns", [], []
        with socket.create_server(address, family=socket.AF_UNIX) as server:
            server.settimeout(120)
            script = [sys.executable, *launcher, str(TIMED), model, str(accumulation), address]
            for command in (script, probed(misstep, script, folder, ranks)):
                environment = os.environ | {"MISSTEP_UNGUARDED": folder}
                processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
                with server.accept()[0] as connection:
                    loops.append(connection.makefile("rwb", buffering=0))
                turn(loops[-1])  # The first window includes the set-up.
        ratios = []
        while (plain := turn(loops[0])) and (with_probe := turn(loops[1])):
            ratios.append(with_probe / plain)
        for loop in loops:
            loop.close()
        codes = [process.wait() for process in processes]
        assert codes == [0, 0], f"the plain run and the probed one exited with {codes}"
        return ratios


def overhead(misstep, model, accumulation, ranks=1):
    return median(ratio for _ in range(ROUNDS) for ratio in paired_ratios(misstep, model, accumulation, ranks))


def standard_set(misstep, *options):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [misstep, "test", *options, "--report", f"{folder}/report.json", "--", sys.executable, SMALL]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start, len(json.loads(Path(folder, "report.json").read_text())["scenarios"])


def four_ranks(misstep):
    start = time.perf_counter()
    command = [misstep, "test", "--ranks", "4", "--", sys.executable, SHARDED, "fsdp2"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def measure(build):
    misstep = build / "bin/misstep"
    figures = {}
    for key, model, accumulation in (
        ("", "lm", 4),
        ("_lm_every_batch", "lm", 1),
        ("_mlp", "mlp", 4),
        ("_small_tensors", "small", 1),
    ):
        figures["probe_overhead" + key] = overhead(misstep, model, accumulation)
    figures["probe_overhead_fsdp2"] = overhead(misstep, "lm", 4, ranks=2)
    forked, cases = standard_set(misstep)
    fresh, _ = standard_set(misstep, "--fresh")
    figures["four_ranks_seconds"] = four_ranks(misstep)
    return figures | {"standard_cases": cases, "standard_set_seconds": forked, "fork_speedup": fresh / forked}
