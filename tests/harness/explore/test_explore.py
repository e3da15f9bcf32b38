"""`misstep explore` on the built-in loop."""

import json
import os
import shlex
import signal
import subprocess

import pytest

# The fewest faults that each needs. Those that are not listed need one.
NEED_NO_FAULT = {
    "mean-of-means",
    "missing-division",
    "tail-window-underweighted",
    "clip-before-unscale",
    "zero-grad-inside-window",
    "scheduler-each-microbatch",
    "ema-each-microbatch",
    "snn-state-not-reset",
    "ranks-share-data",
    "ranks-share-noise-seed",
    "unseeded-shuffle",
    "optimizer-misses-layer",
    "left-in-eval-mode",
    "evaluates-in-training-mode",
    "same-order-each-epoch",
    "checkpoint-overwritten-in-place",
    "removes-before-saving",
    "schedule-horizon-in-epochs",
    "losses-kept-for-log",
}
NEED_TWO_FAULTS = {"patience-not-restored"}
# With no kill to tear it, the save itself gives it away.
SHOWS_SOONER_AS = {"checkpoint-overwritten-in-place": "checkpoint-kept"}
IN_QUICK_SUITE = ["tail-window-underweighted", "patience-never-reset", "loss-scales-diverge"]


def explore(misstep, scenario, *arguments):
    return misstep("explore", misstep.write("loop.json", scenario), *arguments)


def account(finished):
    (only,) = finished.report["explore"]
    return only


def violated(entry):
    return {name for name, verdict in entry["properties"].items() if verdict == "violated"}


def check_found_and_shrunk(misstep, reference, defect):
    found = explore(misstep, {"defect": defect}, "--out", "bug.json")
    assert found.code == 1, defect
    written = json.loads((misstep.folder / "bug.json").read_text())
    assert written == account(found)["failure"]["shrunk"]
    fewest = 0 if defect in NEED_NO_FAULT else 2 if defect in NEED_TWO_FAULTS else 1
    assert len(written.get("faults", [])) == fewest, written

    again = misstep("run", "bug.json")
    (row,) = [line for line in reference["defects"].splitlines() if f"`{defect}`" in line]
    assert again.code == 1
    assert SHOWS_SOONER_AS.get(defect, row.split("`")[-2]) in violated(again.only), written
    assert misstep("run", "bug.json", "--set", "defect=null").code == 0, written


@pytest.mark.parametrize("defect", IN_QUICK_SUITE)
def test_a_defect_is_found_and_shrunk_to_a_file_that_fails_until_it_is_fixed(misstep, reference, defect):
    check_found_and_shrunk(misstep, reference, defect)


@pytest.mark.full
def test_every_defect_is_found_and_shrunk(misstep, reference):
    for line in misstep("list", "defects").out.splitlines():
        check_found_and_shrunk(misstep, reference, line.split()[0])


def test_safe_survives_every_fault_at_every_place(misstep):
    done = explore(misstep, {}, "--cases", 200, "--out", "bug.json")
    assert done.code == 0, done.out
    assert done.report["summary"]["passed"] == account(done)["cases"] == 200
    assert not (misstep.folder / "bug.json").exists()
    for what in ("faults", "places", "properties"):
        assert [name for name, cases in account(done)[what].items() if cases == 0] == []
    assert set(account(done)["varied"]["trainer.precision"]) == {"fp32", "bf16", "fp16"}
    assert set(account(done)["varied"]["trainer.ranks"]) == {1, 2, 3, 4}


def test_the_seed_decides_the_result_and_the_jobs_do_not(misstep):
    def result(*arguments):
        done = explore(misstep, {"defect": "retry-counts-twice"}, "--shrink", 5, "--out", "bug.json", *arguments)
        return account(done), [run["fingerprint"] for run in done.report["scenarios"]]

    alone = result("--seed", 3, "--jobs", 1)
    assert alone == result("--seed", 3, "--jobs", 3)
    assert alone[0]["failure"]["found"]["workload"] != result("--seed", 4)[0]["failure"]["found"]["workload"]
    assert (alone[0]["failure"]["shrink_runs"], alone[0]["failure"]["shrink_finished"]) == (5, False)


def test_the_cases_do_not_depend_on_the_defect_and_each_can_be_repeated(misstep):
    def runs(done):
        return [(run["about"], run["faults"], run["fingerprint"]) for run in done.report["scenarios"]]

    sound = explore(misstep, {}, "--cases", 6)
    assert runs(misstep(*shlex.split(sound.report["scenarios"][4]["replay"])[1:])) == runs(sound)[4:5]
    assert runs(explore(misstep, {}, "--cases", 6, "--shard", "2/3")) == runs(sound)[1::3]
    assert runs(explore(misstep, {"defect": "uneven-inputs"}, "--cases", 6)) == runs(sound)


def test_a_written_window_size_is_varied_unless_it_is_held(misstep):
    trainer = {"accumulation": 1, "ranks": 1, "patience": None, "ema": 0.5}
    scenario = {"defect": "tail-window-underweighted", "trainer": trainer}
    held = explore(
        misstep, scenario, "--cases", 30, "--set", "trainer.precision=bf16", "--keep", "trainer.accumulation"
    )
    assert held.code == 0
    assert account(held)["kept"] == ["trainer.precision", "trainer.accumulation", "trainer.ema"]
    assert {run["precision"] for run in held.report["scenarios"] if run["precision"]} == {"bf16"}
    assert {"trainer.patience.limit", "trainer.ema"}.isdisjoint(account(held)["varied"])

    free = explore(misstep, scenario)
    shrunk = account(free)["failure"]["shrunk"]["trainer"]
    assert shrunk["accumulation"] > 1
    assert {**shrunk, "accumulation": 1} == trainer
    assert "--keep trainer.accumulation" in free.out


def test_the_scenarios_own_faults_come_first_and_are_shrunk_too(misstep):
    faults = [
        {"kind": "nan_loss", "batch": 2},
        {"kind": "nan_grad", "batch": [7, 9]},
        {"kind": "inf_loss", "batch": 20},
    ]
    scenario = {"defect": "stale-nan-grads-after-skip", "faults": faults, "expect": {"violated": ["recovers"]}}
    failure = account(explore(misstep, scenario))["failure"]
    assert (failure["case"], failure["found"]["faults"]) == (1, faults)
    assert failure["shrunk"]["faults"] == [{"kind": "nan_grad", "batch": 0}]


def test_a_subject_that_does_not_repeat_itself_fails_before_any_fault(misstep):
    done = explore(misstep, {"defect": "unseeded-shuffle", "rerun": False})
    assert (done.code, account(done)["deterministic"], violated(done.only)) == (1, False, {"rerun-identical"})
    assert "not deterministic" in done.out
    assert misstep(*shlex.split(done.only["replay"])[1:]).code == 1


def test_an_allowed_property_is_searched_past(misstep):
    lightning = {"trainer": {"preset": "lightning"}, "matrix": {"trainer.ranks": [1]}}
    assert account(explore(misstep, lightning, "--shrink", 0))["failure"]["failed"] == ["state-finite"]
    done = explore(misstep, lightning, "--allow", "state-finite", "--cases", 10)
    assert done.code == 0, done.out
    assert {"state-finite"} in map(violated, done.report["scenarios"])


def test_the_file_stands_alone_and_an_earlier_one_is_not_replaced(misstep):
    misstep.write("in/rows.csv", "".join(f"{row},{row % 5},{row % 3}\n" for row in range(20)))
    misstep.write("in/base.json", {"about": "Base.", "workload": {"data": "rows.csv"}, "defect": "missing-division"})
    misstep.write("in/loop.json", {"extends": "base.json", "matrix": {"trainer.accumulation": [1, 2]}})
    earlier = misstep.folder / misstep.write("misstep-out/loop-failure.json", "earlier")
    done = misstep("explore", "in/loop.json", "--cases", 3)
    assert [search["cases"] for search in done.report["explore"]] == [3, 1]
    assert earlier.read_text() == "earlier"
    for name in ("base", "loop"):
        (misstep.folder / f"in/{name}.json").unlink()
    again = misstep("run", done.report["explore"][1]["failure"]["out"])
    assert (again.code, again.only["batches_run"]) == (1, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases", "0"], "--cases"),
        (["--allow", "state-finit"], 'did you mean "state-finite"'),
        (["--keep", "trainer.tail"], "does not vary this key"),
        (["--out", "loop.json"], "reads that file"),
        (["--out", "./base.json"], "reads that file"),
        (["--out", "report.json"], "already reads or writes that file"),
        (["--out", "nowhere/bug.json"], "cannot write there"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(misstep, arguments, message):
    misstep.write("base.json", {"defect": "missing-division"})
    done = explore(misstep, {"extends": "base.json"}, *arguments)
    assert (done.code, done.out, done.report) == (2, "", None)
    assert message in done.err


def test_a_timeout_ends_the_search_without_a_pass(misstep):
    done = explore(misstep, {"faults": [{"kind": "rank_stall", "batch": 1, "seconds": 600}]}, "--timeout", 3)
    assert done.code == 3
    assert done.report["scenarios"][-1]["outcome"] == "timeout"
    assert account(done)["cases"] <= 2


def test_an_interrupted_search_writes_its_report_and_is_no_pass(misstep):
    command = [misstep.program, "explore", misstep.write("loop.json", {}), "--cases", "100000", "--report", "r.json"]
    reader, terminal = os.openpty()
    process = subprocess.Popen(command, cwd=misstep.folder, stdout=terminal, env={**os.environ, "TERM": "xterm"})
    progress = b""
    while b"case 5 of" not in progress:
        progress += os.read(reader, 1024)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 3
    os.close(reader)
    os.close(terminal)
    report = json.loads((misstep.folder / "r.json").read_text())
    assert report["interrupted"]
    assert report["summary"]["passed"] == report["explore"][0]["cases"] > 0
