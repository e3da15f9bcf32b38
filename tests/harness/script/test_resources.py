"""misstep leaves the machine its memory, and tells how far a long test has come."""

import json
import os
import pty
import re
import subprocess

import pytest

LOOP = """
    for step in range(8):
        optimizer.zero_grad()
        model(draw()[0]).square().mean().backward()
        if finite():
            optimizer.step()
        else:
            exec(sys.argv[1])
"""


def memory_figures(available_mib):
    return f"MemTotal: {20 << 20} kB\nMemAvailable: {available_mib << 10:12} kB\n"


@pytest.fixture
def with_free_memory(misstep):
    """Runs misstep in a mount namespace of its own, where the file `meminfo` stands for the kernel's."""
    mount = [
        "unshare",
        "--user",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount --bind meminfo /proc/meminfo && "$@"',
    ]
    misstep.write("meminfo", "")
    if subprocess.run([*mount, "-", "true"], cwd=misstep.folder, capture_output=True).returncode != 0:
        pytest.skip("this machine allows no mount namespace")

    def run(mib, *arguments):
        misstep.write("meminfo", memory_figures(mib))
        command = [*mount, "-", misstep.program, "test", "--report", "report.json", *arguments]
        environment = os.environ | {"MISSTEP_UNGUARDED": str(misstep.folder)}
        done = subprocess.run(command, cwd=misstep.folder, env=environment, capture_output=True, timeout=600)
        return done.returncode, json.loads((misstep.folder / "report.json").read_text())

    return run


def test_a_run_that_takes_the_last_memory_is_ended_and_is_no_finding(with_free_memory, python, script):
    fills = f"import time; print({memory_figures(100)!r}, file=open('meminfo', 'r+'), flush=True); time.sleep(500)"
    code, report = with_free_memory(16_000, "--case", "nan_loss@2", "--", python, script(LOOP), fills)
    (case,) = report["scenarios"]
    assert (code, case["status"], report["findings"]) == (3, "error", []) and "out of memory" in case["problems"][0]


def test_cases_take_turns_where_only_one_fits(with_free_memory, python, script):
    alone = "import fcntl, time; fcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB); time.sleep(1)"
    cases = ("--case", "nan_loss@2", "--case", "nan_grad@2")
    code, report = with_free_memory(1024 + 300, *cases, "--", python, script(LOOP), alone)
    assert (code, [case["outcome"] for case in report["scenarios"]]) == (0, ["completed", "completed"])


def test_a_terminal_shows_progress_and_an_estimate(misstep, python, script):
    reader, terminal = pty.openpty()
    command = [misstep.program, "test", "--case", "nan_loss@2", "--", python, script(LOOP), "pass"]
    with subprocess.Popen(command, cwd=misstep.folder, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        shown = b""
        while b"passed" not in shown and b"failed" not in shown:
            shown += os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)
    assert process.returncode == 0 and re.search(rb"0 of 1 cases done, about \d+ s left", shown), shown


@pytest.mark.full
def test_a_log_gets_lines_of_progress(misstep, python, script):
    done = misstep("test", "--case", "nan_loss@2", "--", python, script(LOOP), "import time; time.sleep(11)")
    assert re.search(r"^running: 0 of 1 cases done, about \d+ s left$", done.err, re.MULTILINE), done.err
