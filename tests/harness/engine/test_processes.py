"""What the engine does when ranks hang, stall or die, and when the user gives up."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

HANGS = {"trainer": {"ranks": 2}, "faults": [{"kind": "rank_stall", "batch": 3, "rank": 1, "seconds": 600}]}


def processes_in(folder):
    """Each live process that works in the folder, and its parent."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "cwd").readlink() == folder:
                found[int(entry.name)] = int((entry / "stat").read_text().rsplit(")", 1)[1].split()[1])
    return found


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.fixture
def hung_run(misstep):
    """A suite of three on one job, while the ranks of its second scenario hang."""
    for name, scenario in {"a": {}, "b": {**HANGS, "rerun": False}, "c": {}}.items():
        misstep.write(f"suite/{name}.json", scenario)
    scratch = misstep.folder / "scratch"
    scratch.mkdir()
    process = subprocess.Popen(
        [misstep.program, "run", "suite", "--jobs", "1", "--report", "report.json"],
        cwd=misstep.folder,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline().startswith("PASS")

    def both_ranks():
        family = processes_in(misstep.folder)
        ranks = [pid for pid, parent in family.items() if family.get(parent) == process.pid]
        connected = len(ranks) == 2 and all(len(os.listdir(f"/proc/{pid}/task")) > 1 for pid in ranks)
        return connected and (family[ranks[0]], sorted(ranks))

    process.worker, process.ranks = wait_for(both_ranks)
    yield process
    process.kill()
    process.communicate()


def statuses(misstep):
    report = json.loads((misstep.folder / "report.json").read_text())
    return [(entry["status"], entry["outcome"]) for entry in report["scenarios"]], report["unfinished"]


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_no_file_and_a_partial_report(misstep, hung_run, interrupt):
    os.killpg(hung_run.pid, interrupt)
    assert hung_run.wait(60) == 3
    assert processes_in(misstep.folder) == {}
    assert list((misstep.folder / "scratch").iterdir()) == []
    assert statuses(misstep) == ([("passed", "completed")], ["b", "c"])


def test_no_process_outlives_an_engine_that_is_killed(misstep, hung_run):
    hung_run.kill()
    assert wait_for(lambda: not processes_in(misstep.folder))


def test_ranks_that_crash_cost_their_own_scenario_only(misstep, hung_run):
    for rank in hung_run.ranks:
        os.kill(rank, signal.SIGSEGV)
    hung_run.wait(60)
    (first, second, third), _ = statuses(misstep)
    assert first == third == ("passed", "completed")
    assert second[0] != "passed"


def test_a_worker_that_dies_costs_its_own_scenario_only(misstep, hung_run):
    os.kill(hung_run.worker, signal.SIGKILL)
    assert hung_run.wait(60) == 3
    assert statuses(misstep) == ([("passed", "completed"), ("error", None), ("passed", "completed")], [])
    assert processes_in(misstep.folder) == {}


def test_a_hang_times_out_and_the_suite_goes_on(misstep):
    hangs = misstep.write("a.json", {**HANGS, "timeout": 1})
    result = misstep("run", hangs, misstep.write("b.json", {}), "--jobs", 1)
    assert result.code == 3
    assert statuses(misstep) == ([("inconclusive", "timeout"), ("passed", "completed")], [])
    assert result.scenarios["a"]["findings"] == []


def test_a_deadlock_names_each_ranks_collective_and_needs_no_timeout(misstep):
    scenario = {
        "trainer": {"preset": "pytorch", "ranks": 3, "bad_loss": "drop_batch"},
        "faults": [{"kind": "nan_loss", "batch": 7, "rank": 1}],
    }
    (finding,) = misstep.run(scenario, "--timeout", 1e6).only["findings"]
    waits = "waits in all_reduce (gradient bucket 0 of window 7, 1856 x float)"
    assert finding["message"] == f"rank 0 {waits}; rank 1 has ended (completed); rank 2 {waits}"


def test_reports_are_the_same_at_any_number_of_jobs_and_shards(misstep):
    def entries(*arguments):
        report = misstep("run", "--tag", "ranks", "--set", "rerun=false", *arguments).report
        return [{**entry, "seconds": 0} for entry in report["scenarios"]]

    alone = entries("--jobs", 1)
    assert len(alone) > 10
    assert entries("--jobs", 5) == alone
    assert entries("--shard", "2/3") == alone[1::3]


def test_sixteen_ranks(misstep):
    scenario = {
        "workload": {"samples": 256},
        "trainer": {"ranks": 16, "accumulation": 2},
        "faults": [{"kind": "nan_loss", "batch": 1, "rank": 11}],
    }
    entry = misstep.run(scenario).only
    assert entry["status"] == "passed"
    assert sorted(batch["weight"] for batch in entry["windows"][0]["batches"]) == pytest.approx([0] + [1 / 31] * 31)


@pytest.fixture
def tape(misstep, root):
    entry = misstep("run", root / "scenarios/reports/ddp-nan/symptom.json", "--history", ".", "--tape").only
    return entry, [misstep.program.with_name("misstep-worker"), misstep.folder / "symptom.rank1.tape"]


def test_one_rank_runs_again_alone_from_its_tape(misstep, tape):
    entry, command = tape
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    events = [json.loads(line) for line in (misstep.folder / entry["history"]).read_text().splitlines()[1:]]
    first_run = itertools.takewhile(lambda event: event["type"] != "run", events)
    recorded = [e["state"]["weights"]["digest"] for e in first_run if e["rank"] == 1 and e["type"] == "window"]
    assert [line.split()[-1] for line in lines if " weights " in line] == recorded
    assert "batch 2: non-finite in loss (forward): aten::div" in lines


@pytest.mark.skipif(not shutil.which("gdb"), reason="gdb is not installed")
def test_gdb_stops_at_the_first_nonfinite_value(tape):
    gdb = ["gdb", "-nx", "-batch", "-ex", "run", "-ex", "backtrace", "--args"]
    output = subprocess.run([*gdb, *tape[1], "--break"], capture_output=True, text=True).stdout
    assert "SIGTRAP" in output
    assert "Trainer::attempt" in output


def test_a_rank_is_killed_once_however_many_faults_ask_for_it(misstep):
    entry = misstep.run({"faults": [{"kind": "rank_kill", "batch": 2}] * 2, "expect": {"outcome": "crashed"}}).only
    assert (entry["status"], [fault["fired"] for fault in entry["faults"]]) == ("passed", [1, 0])
