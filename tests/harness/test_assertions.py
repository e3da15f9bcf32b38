"""misstep.testing, as a user of an installed misstep imports it."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def run_pytest(misstep, build):
    def run(test):
        misstep.write("test_mine.py", f"from misstep.testing import *\n\ndef test_it():\n    {test}\n")
        environment = {**os.environ, "PYTHONPATH": str(build / "share/misstep/python"), "PATH": "/usr/bin:/bin"}
        command = [sys.executable, "-m", "pytest", "-q", "test_mine.py"]
        return subprocess.run(command, cwd=misstep.folder, env=environment, capture_output=True, text=True)

    return run


def test_a_pass_returns_the_report(misstep, run_pytest):
    misstep.write("a b.json", {"faults": [{"kind": "nan_loss", "batch": 1}]})
    done = run_pytest('assert assert_scenarios_pass("a b.json")["scenarios"][0]["faults"][0]["fired"] == 1')
    assert done.returncode == 0, done.stdout


def test_a_failure_tells_its_story(misstep, run_pytest):
    misstep.write("mine.json", {"faults": [{"kind": "nan_grad", "batch": 1}]})
    done = run_pytest('assert_scenarios_pass("mine.json", options=["--set", "trainer.preset=lightning"])')
    assert done.returncode == 1
    assert "misstep run failed" in done.stdout and "state-finite" in done.stdout
    assert "subprocess" not in done.stdout


def test_a_script_that_never_trains_is_no_pass(misstep, run_pytest):
    misstep.write("train.py", "import sys; sys.exit('no data in ' + sys.argv[1])")
    done = run_pytest('assert_script_passes("train.py", "my folder", strict=True)')
    assert done.returncode == 1
    assert "misstep test was inconclusive" in done.stdout and "no data in my folder" in done.stdout
