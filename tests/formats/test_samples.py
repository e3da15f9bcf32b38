"""What users stored with an earlier release still opens. Never edit a sample: add one for each new format."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent


def holds(old, new):
    """Whether all of `old` is still in `new`, which may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(holds, old, new))
    return old == new


def test_a_scenario_of_format_1_runs(misstep):
    result = misstep("run", SAMPLES / "scenario-1.json")
    assert (result.code, len(result.scenarios)) == (0, 2)


def test_a_history_of_format_1_gives_all_of_the_report_of_format_1(misstep):
    stored = json.loads((SAMPLES / "report-1.json").read_text())
    report = misstep("check", SAMPLES / "history-1.jsonl").report
    assert stored.keys() <= report.keys()
    for key, value in stored["scenarios"][0].items():
        assert key in ("seconds", "replay", "history") or holds(value, report["scenarios"][0][key]), key


def test_a_tape_of_format_1_plays(misstep):
    command = [misstep.program.with_name("misstep-worker"), SAMPLES / "tape-1.tape"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert "batch 1: nan_loss injected" in lines
    assert lines[-1] == "completed"


def test_a_scripts_history_of_format_1_is_judged(misstep):
    entry = misstep("check", SAMPLES / "history-1-script.jsonl").only
    assert [(finding["cause"], finding["source"]) for finding in entry["findings"]] == [
        ("clip-before-unscale", "train.py:21")
    ]
    assert [window["applied"] for window in entry["windows"]] == [True, True, False, True, True, True]


def test_a_history_of_format_2_holds_the_runs_that_its_verdict_needs(misstep):
    entry = misstep("check", SAMPLES / "history-2-script.jsonl").only
    assert [(finding["property"], finding["source"]) for finding in entry["findings"]] == [
        ("resume-identical", "train.py:20"),
        ("accumulation-exact", "train.py:16"),
    ]
    assert "optimizer" in entry["findings"][0]["message"]
    assert entry["properties"]["rerun-identical"] == "held"


def test_a_history_with_the_events_of_a_whole_run_is_judged(misstep):
    entry = misstep("check", SAMPLES / "history-2-whole-run.jsonl").only
    assert {(finding["cause"], finding["source"]) for finding in entry["findings"]} == {
        ("nan-as-best", "train.py:22"),
        ("in-place", "train.py:22"),
    }


def test_a_history_of_a_sharded_run_is_judged(misstep):
    entry = misstep("check", SAMPLES / "history-2-sharded.jsonl").only
    assert [(finding["cause"], finding["source"]) for finding in entry["findings"]] == [
        ("shard-skipped", "train.py:13")
    ]
    assert [batch["weight"] for batch in entry["windows"][0]["batches"]] == pytest.approx([0.5, 0.5])


def test_a_report_of_format_1_is_still_a_baseline_though_more_is_found_now(misstep):
    script = misstep.write("train.py", (SAMPLES / "train.py").read_text())
    command = ("--strict", "--case", "nan_grad@3", "--", sys.executable, script)
    assert misstep("test", *command).report["summary"]["failed"] == 1
    done = misstep("test", "--baseline", SAMPLES / "report-1-script.json", *command)
    assert done.code == 0, done.out
    assert "no policy explains" in done.out
