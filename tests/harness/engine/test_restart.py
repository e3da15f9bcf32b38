"""A killed run resumes, and its report and stored history say what an unbroken run's do."""

import json

import pytest

BASE = {
    "rerun": False,
    "workload": {"samples": 96, "epochs": 2, "width": 8, "dropout": 0.1, "batch_norm": True},
    "trainer": {"accumulation": 4, "precision": "fp16", "scaler": {"initial": 1024}},
}
OTHERS = [{"kind": "grad_overflow", "batch": 4}, {"kind": "nan_loss", "batch": 1, "rank": 0}]
RESTART = {"kind": "restart", "batch": 5}


def run(misstep, faults, *arguments, **keys):
    return misstep.run({**BASE, "faults": faults, **keys}, *arguments).only


@pytest.mark.parametrize(("ranks", "during"), [(1, "batch"), (1, "save"), (4, "batch"), (3, "save")])
def test_the_report_counts_only_the_work_that_stayed(misstep, ranks, during):
    size = ("--set", f"trainer.ranks={ranks}")
    unbroken = run(misstep, OTHERS, *size)
    restarted = run(misstep, [*OTHERS, {**RESTART, "during": during}], *size)
    assert (restarted["status"], restarted["properties"]["resume-identical"]) == ("passed", "held")
    assert unbroken["properties"]["resume-identical"] == "not_exercised"
    assert [fault["fired"] for fault in restarted["faults"]] == [ranks, 1, ranks]
    for key in ("fingerprint", "batches_run", "first_nonfinite"):
        assert restarted[key] == unbroken[key]

    def weights(entry):
        return [(w["index"], w["scale"], [(b["batch"], b["weight"]) for b in w["batches"]]) for w in entry["windows"]]

    assert weights(restarted) == weights(unbroken)


def test_the_history_keeps_the_kill_and_the_rolled_back_batches(misstep):
    path = misstep.folder / run(misstep, [RESTART], "--history", ".")["history"]
    events = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    assert [e["batch"] for e in events if e["type"] == "batch"][:9] == [0, 1, 2, 3, 4, 5, 4, 5, 6]
    assert next(e["reason"] for e in events if e["type"] == "end") == "rank 0 was killed by signal 9"


@pytest.mark.parametrize(("defect", "verdict"), [(None, "held"), ("scaler-not-restored", "violated")])
def test_a_stored_history_gives_the_same_verdicts(misstep, defect, verdict):
    entry = run(misstep, [*OTHERS, {**RESTART, "batch": 9}], "--history", ".", defect=defect)
    checked = misstep("check", entry["history"]).only
    assert checked["properties"]["resume-identical"] == verdict
    for key in ("properties", "findings", "windows", "faults"):
        assert checked[key] == entry[key]


def test_a_history_that_ends_at_a_launch_is_refused_or_proves_nothing(misstep):
    path = misstep.folder / run(misstep, [RESTART], "--history", ".")["history"]
    lines = path.read_text().splitlines(keepends=True)
    resume, reference = [i for i, line in enumerate(lines) if '"launch"' in line]
    for end in (resume, resume + 3, reference + 3):
        refused = misstep("check", misstep.write("cut.jsonl", "".join(lines[:end])))
        assert (refused.code, "cut off" in refused.err) == (2, True)
    alone = misstep("check", misstep.write("cut.jsonl", "".join(lines[:reference])))
    assert (alone.code, alone.only["properties"]["resume-identical"]) == (3, "inconclusive")


def test_going_back_past_a_good_checkpoint_is_a_violation_though_the_end_is_the_same(misstep):
    path = misstep.folder / run(misstep, [{**RESTART, "batch": 1}], "--history", ".")["history"]
    late = misstep.folder / run(misstep, [{**RESTART, "batch": 9}], "--history", "late")["history"]

    def split(history):
        text = history.read_text()
        at = text.index('{"rank":0,"type":"launch"')
        return text[:at], text[at:]

    entry = misstep("check", misstep.write("lost.jsonl", split(late)[0] + split(path)[1])).only
    assert [(f["property"], f["message"]) for f in entry["findings"]] == [
        ("resume-identical", "the last good checkpoint was lost: it held 2 windows, and the run resumed with 0")
    ]


def test_a_restart_that_finds_no_save_is_inconclusive_unless_the_run_had_stopped(misstep):
    faults = [{**RESTART, "during": "save"}]
    never = ("--set", "trainer.checkpoint.every=100")
    assert run(misstep, faults, *never)["status"] == "inconclusive"
    assert run(misstep, [*faults, {"kind": "nan_loss"}], *never)["status"] == "passed"


def test_a_difference_that_the_restart_did_not_cause_is_not_blamed_on_it(misstep):
    entry = run(misstep, [RESTART], defect="unseeded-shuffle", rerun=True)
    assert [finding["property"] for finding in entry["findings"]] == ["rerun-identical"]
    drift = {"kind": "rank_drift", "batch": 1, "rank": 1}
    entry = run(misstep, [drift, RESTART], trainer={"preset": "pytorch", "ranks": 2})
    assert [finding["property"] for finding in entry["findings"]] == ["ranks-agree"]
