"""What `misstep watch` and the tracer cost, and whether a late NaN is slower to replay."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOOP = Path(__file__).with_name("watch_loop.py")
PAIRS = 2
LATE = """
import sys, torch
net = torch.nn.Linear(8, 8, bias=False)
optimizer = torch.optim.SGD(net.parameters(), 1e-4)
for step in range(int(sys.argv[1]) + 1):
    x = torch.randn(4, 8) * (step != int(sys.argv[1]))
    optimizer.zero_grad()
    net(x).square().sum(1).sqrt().mean().backward()
    optimizer.step()
"""


class Loop:
    def __init__(self, *command, env=None):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.parameters = int(self.process.stdout.readline())
        self.seconds_per_step("plain", 5)

    def seconds_per_step(self, mode, steps):
        print(mode, steps, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def overheads(build, model, steps):
    """The two loops take turns, so that both meet the same machine. Times are CPU times."""
    # Left alone, malloc returns memory at random, and a step's thousands of page faults drown a few per cent.
    steady = {**os.environ, "MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    importable = {**steady, "PYTHONPATH": str(build / "share/misstep/python")}
    plain_times, watched_times = [], []
    traced, anomaly = [], []
    for _ in range(PAIRS):
        plain = Loop(sys.executable, LOOP, model, env=importable)
        watched = Loop(build / "bin/misstep", "watch", "--", sys.executable, LOOP, model, env=steady)
        for _ in range(20):
            plain_times.append(plain.seconds_per_step("plain", steps))
            watched_times.append(watched.seconds_per_step("plain", steps))
        for _ in range(4):
            base = plain.seconds_per_step("plain", 4)
            traced.append(plain.seconds_per_step("trace", 4) / base)
            anomaly.append(plain.seconds_per_step("anomaly", 4) / base)
        for loop in (plain, watched):
            loop.process.communicate()
    return {
        "parameters": plain.parameters,
        "step_ms": 1e3 * statistics.median(plain_times),
        "watch_ratio": sum(watched_times) / sum(plain_times),
        "tracer_ratio": statistics.median(traced),
        "anomaly_mode_ratio": statistics.median(anomaly),
    }


def replay_seconds(build, batch):
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": {**os.environ, "XDG_STATE_HOME": folder}, "capture_output": True}
        (Path(folder) / "late.py").write_text(LATE)
        command = [build / "bin/misstep", "watch", "--", sys.executable, "late.py", str(batch)]
        subprocess.run(command, check=True, **options)
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            assert subprocess.run([build / "bin/misstep", "replay", "misstep-out"], **options).returncode == 1
            seconds.append(time.perf_counter() - began)
        return min(seconds)


def measure(build: Path) -> dict:
    build = build.resolve()
    return {
        "mlp": overheads(build, "mlp", 12),
        "transformer": overheads(build, "transformer", 4),
        "small_tensors": overheads(build, "small", 2),
        "replay_seconds": {f"batch_{batch}": replay_seconds(build, batch) for batch in (4, 40_000)},
    }


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1])), indent=2))
