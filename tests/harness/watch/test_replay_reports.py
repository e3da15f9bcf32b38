"""`misstep replay REPORT` runs a report's failures again."""

import os
import shutil
import subprocess

import pytest

CARELESS = {
    "name": "it's $(careless)",
    "workload": {"model": "lm", "guards": False, "samples": 16},
    "trainer": {"clip_norm": 3},
    "faults": [{"kind": "degenerate_batch", "how": "no_labels", "batch": 2}],
}


@pytest.fixture
def stored(misstep):
    misstep.write("a folder/careless.json", CARELESS)
    misstep.write("a folder/sound.json", {"name": "sound", "workload": {"samples": 16}})
    report = misstep("run", "a folder", "--jobs", 1).report
    misstep.write("stored.json", report)
    return report


def test_only_the_failures_run_again_with_the_same_result(misstep, stored):
    result = misstep("replay", "stored.json")
    (before,) = (entry for entry in stored["scenarios"] if entry["status"] == "failed")
    assert result.code == 1
    assert {**result.only, "seconds": 0} == {**before, "seconds": 0}
    assert before["first_nonfinite"]["op"] in result.out
    assert result.out.count("1 failed") == 1


def test_a_repaired_scenario_passes_and_a_lost_one_is_an_error(misstep, stored):
    misstep.write("a folder/careless.json", {**CARELESS, "workload": {"model": "lm", "samples": 16}})
    assert misstep("replay", "stored.json").code == 0
    assert misstep("replay", "stored.json", "--filter", "so*").only["name"] == "sound"
    (misstep.folder / "a folder/careless.json").unlink()
    result = misstep("replay", "stored.json")
    assert (result.code, result.only["status"]) == (3, "error")


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("gdb"), reason="gdb is not installed")
def test_debug_stops_a_built_in_scenario_in_gdb(project, stored):
    assert "SIGTRAP" in project.debug("stored.json", "quit\n").stdout


@pytest.mark.parametrize(
    "command",
    [
        "touch made",
        "misstep run a.json; touch made",
        "misstep run $(touch made)",
        "misstep run a.json --junit=made",
        "misstep watch -- touch made",
        "misstep run 'a.json",
        "",
    ],
)
def test_a_command_that_misstep_would_not_write_is_refused(misstep, command):
    misstep.write("stored.json", {"format": 1, "scenarios": [{"name": "a", "status": "failed", "replay": command}]})
    result = misstep("replay", "stored.json")
    assert result.code == 2
    assert "not a command that misstep puts into a report" in result.err
    assert not (misstep.folder / "made").exists()


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        ('{"format": 1, "scenarios": [{"na', 2, "neither a capsule nor a whole report"),
        ('{"faults": []}', 2, "not a report"),
        ('{"format": 2, "scenarios": []}', 2, "format 1"),
        ('{"format": 1, "scenarios": [7]}', 2, "scenarios[0]"),
        ('{"format": 1, "scenarios": [{"status": "passed"}]}', 3, "nothing to replay"),
    ],
)
def test_a_report_with_nothing_to_run_is_explained(misstep, text, code, cause):
    result = misstep("replay", misstep.write("stored.json", text))
    assert result.code == code
    assert cause in result.err


def on_terminal(misstep, answer, *arguments):
    typist, terminal = os.openpty()
    os.write(typist, answer)
    try:
        command = [misstep.program, *arguments]
        return subprocess.run(command, cwd=misstep.folder, stdin=terminal, capture_output=True, text=True, timeout=300)
    finally:
        os.close(typist)
        os.close(terminal)


def test_the_commands_are_shown_and_a_terminal_is_asked_about_anothers_report(misstep, stored, monkeypatch):
    (command,) = (entry["replay"] for entry in stored["scenarios"] if entry["status"] == "failed")
    own = on_terminal(misstep, b"", "replay", "stored.json")
    assert (own.returncode, own.stderr) == (1, "") and own.stdout.startswith(f"Running:\n  {command}\n")

    monkeypatch.setenv("XDG_STATE_HOME", str(misstep.folder / "another user"))
    declined = on_terminal(misstep, b"\n", "replay", "stored.json")
    assert declined.returncode == 3 and declined.stdout.endswith(f"  {command}\n") and "[y/N]" in declined.stderr
    assert on_terminal(misstep, b"y\n", "replay", "stored.json").returncode == 1
