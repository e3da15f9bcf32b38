"""A protected loop ends as its twin does: the plain one in a healthy run, and one that skips by hand in a bad one."""

import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.any_torch


def test_each_kind_of_loop_ends_as_its_twin(python, build, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(build / "share/misstep/python")}
    command = [python, Path(__file__).with_name("twins.py"), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results, wrong = json.loads(done.stdout), []
    for name, runs in results.items():
        assert runs["plain"] != runs["by hand"] and runs["by hand"]["is_finite"], name
        expected = {"healthy": (runs["plain"], 0), "input": (runs["by hand"], 1)}
        if "fp16" in name:  # To its scaler the other two are overflows.
            assert runs["plain"]["scale"] < 2**21
            assert runs["gradient"]["log"] == runs["spike"]["log"] == []
        else:
            expected.update(gradient=(runs["by hand"], 1), spike=(runs["by hand"], 1))
        for fault, (twin, skips) in expected.items():
            end, log = runs[fault]["end"], runs[fault]["log"]
            if end != twin or [line.startswith("misstep: skipped window 10 ") for line in log] != [True] * skips:
                wrong.append((name, fault, [key for key in twin if end[key] != twin[key]], log))
    assert wrong == []
