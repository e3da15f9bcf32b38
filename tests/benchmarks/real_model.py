"""What the standard cases cost on distilgpt2 under the Trainer, beside the plain script."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("MISSTEP_FRAMEWORKS_PYTHON", ROOT / ".deps-frameworks/bin/python")
SCRIPT = ROOT / "tests/harness/script/packages/with_distilgpt2.py"
FEW_BATCHES, MORE_BATCHES = 8, 40


def family(pid):
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def gibibytes(pid):
    """Pages that processes share count once."""
    lines = (line for member in family(pid) for line in Path(f"/proc/{member}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 2**20


def cost_of(folder, *command):
    """Its seconds, and the most memory that it and its descendants had."""
    start, peak = time.perf_counter(), 0
    environment = os.environ | {"OMP_NUM_THREADS": "1", "XDG_STATE_HOME": folder, "PYTHONDONTWRITEBYTECODE": "1"}
    environment |= {"MISSTEP_UNGUARDED": f"{folder}/counted", "COUNT_BATCHES_IN": f"{folder}/counted/batches"}
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=sys.stderr) as process:
        while process.poll() is None:
            try:
                peak = max(peak, gibibytes(process.pid))
            except (FileNotFoundError, ProcessLookupError):
                continue
            time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def measure(build):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "counted").mkdir()
        cost_of(folder, PYTHON, SCRIPT, 2)  # Downloads the model, and brings the packages into memory.
        few, _ = cost_of(folder, PYTHON, SCRIPT, 2 * FEW_BATCHES)
        more, plain_peak = cost_of(folder, PYTHON, SCRIPT, 2 * MORE_BATCHES)
        batch = (more - few) / (MORE_BATCHES - FEW_BATCHES)
        start = few - FEW_BATCHES * batch
        Path(folder, "counted/batches").unlink()
        options = ("--jobs", 1, "--report", "report.json")
        seconds, peak = cost_of(folder, build / "bin/misstep", "test", *options, "--", PYTHON, SCRIPT)
        batches = Path(folder, "counted/batches").stat().st_size
        cases = len(json.loads(Path(folder, "report.json").read_text())["scenarios"])
    return {
        "real_model": {
            "plain": {"start_seconds": start, "batch_seconds": batch, "peak_gib": plain_peak},
            "tested": {"cases": cases, "batches": batches, "seconds": seconds, "peak_gib": peak},
        },
        "real_model_time_over_batches": (seconds - start) / (batches * batch),
        "real_model_memory_over_plain": peak / plain_peak,
    }
