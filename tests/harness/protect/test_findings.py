"""The order of the findings of `misstep test`, what `protect` does to each, and what a repair uncovers."""

import re

import pytest
from loop_parts import SCALER

SKIP = "if not nn.utils.clip_grad_norm_(model.parameters(), math.inf).isfinite(): optimizer.zero_grad()"
BY_HAND = "scheduler.step = lambda: optimizer.param_groups[0].update(lr=0.01 / (1 + batch))"
BY_ITSELF = "if not loss.isfinite(): optimizer.zero_grad(); continue"


def only(*cases):
    return [word for case in cases for word in ("--case", case)]


def told(done, key):
    return [(finding["cause"], finding.get(key)) for finding in done.report["findings"]]


def test_the_worst_comes_first_and_what_is_in_every_run_before_what_needs_a_fault(misstep, python, careless):
    parts = {"setup": "accumulation = 2", "backward": BY_ITSELF + "\nif batch % 2 == 0: scheduler.step()"}
    cases = only("nan_activation@5", "nan_loss@4-", "nan_grad@5", "clean")
    done = misstep("test", *cases, "--", python, careless(**parts))
    expected = [("weights", "cures"), ("buffers", "leaves"), ("every-batch", "leaves"), ("never-stops", "leaves")]
    assert told(done, "protect")[:4] == expected, done.out
    assert done.out.index("`misstep protect` cures it") < done.out.index("`misstep protect` does not cure it")


@pytest.mark.parametrize(
    ("parts", "case", "cause", "effect"),
    [
        ({"backward": SKIP, "setup": BY_HAND}, "nan_grad@5", "advances-on-skip", "leaves"),
        ({"setup": "bad = (9,)"}, "clean", "loss", "softens"),
        pytest.param({"setup": "bad = (9,)"}, "clean", "weights", "cures", marks=pytest.mark.full),
        pytest.param({"backward": BY_ITSELF}, "nan_loss@4-", "never-stops", "leaves", marks=pytest.mark.full),
    ],
)
def test_what_it_says_of_protect_is_what_a_protected_test_finds(misstep, python, careless, parts, case, cause, effect):
    command = [*only(case), "--", python, careless(**parts)]
    assert (cause, effect) in told(misstep("test", *command), "protect")
    protected = misstep("test", "--protect", *command)
    assert dict(told(protected, "severity")).get(cause) == (None if effect == "cures" else "warning"), protected.out
    assert "protect:" not in protected.out


def test_every_property_has_its_place_in_the_order(misstep, root):
    names = re.findall(r"^([a-z]+-[a-z-]+|recovers) ", misstep("list", "properties").out, re.MULTILINE)
    assert set(names) == set(re.findall(r'Rung\{"(.+?)"', (root / "harness/checker/harm.cpp").read_text()))


def test_a_run_that_is_shorter_than_the_patience_of_protect_is_not_said_to_go_on_for_ever(misstep, python, careless):
    done = misstep(
        "test", "--protect", "--strict", *only("nan_grad@4-"), "--", python, careless(setup="accumulation = 4")
    )
    assert (done.code, done.only["outcome"]) == (0, "completed"), done.out
    assert any("patience of `protect`" in line for line in done.report["not_tested"])


@pytest.mark.parametrize(
    ("setup", "fault", "outcome"),
    [
        ("", {"kind": "inf_loss", "batch": {"from": 4}}, "completed"),
        pytest.param(SCALER, {"kind": "nan_grad", "batch": {"from": 4}}, "stopped", marks=pytest.mark.full),
    ],
    ids=["applied", "backed-off"],
)
def test_a_declared_patience_counts_what_protect_skips(misstep, python, careless, setup, fault, outcome):
    command = [python, careless(setup=setup)]
    done = misstep.run({"command": command, "protect": True, "trainer": {"patience": {"limit": 2}}, "faults": [fault]})
    assert done.only["outcome"] == outcome
    assert "patience-exact" not in [finding["property"] for finding in done.only["findings"]], done.out


def test_a_baseline_bears_what_a_repair_uncovers_and_not_what_it_breaks(misstep, python, careless):
    def test(*options, **parts):
        cases = only("clean", "nan_activation@5", "nan_loss@4-")
        return misstep("test", *cases, "--strict", *options, "--", python, careless(**parts))

    assert told(test(), "known") == [("weights", False)]
    (misstep.folder / "report.json").rename(misstep.folder / "old.json")

    repaired = test("--baseline", "old.json", backward=SKIP)
    hidden = [(cause, "state-finite") for cause in ("buffers", "never-stops", "advances-on-skip")]
    assert (repaired.code, told(repaired, "hidden_by")) == (0, hidden), repaired.out
    assert "uncovered[state-finite]" in repaired.out and "this error is new, and fails nothing" in repaired.out

    as_bad = test(
        "--baseline",
        "old.json",
        backward="if not loss.isfinite(): continue\n" + SKIP.replace("optimizer.zero_grad()", "continue"),
    )
    assert (as_bad.code, told(as_bad, "hidden_by")[0]) == (1, ("stale-gradient", None)), as_bad.out
    in_every_run = test(
        "--baseline",
        "old.json",
        backward=SKIP,
        setup="backward = lambda loss: loss.backward(retain_graph=True); optimizer.zero_grad = lambda: None",
    )
    assert (in_every_run.code, dict(told(in_every_run, "known"))["used-twice"]) == (1, False), in_every_run.out
