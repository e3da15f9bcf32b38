"""Each defect of the catalogue, planted in a script, gets its property whether the policy is declared or inferred."""

import json
from pathlib import Path

import pytest

PLANTED = Path(__file__).resolve().parents[2] / "scripts/planted"
DEFECTS = json.loads((PLANTED / "defects.json").read_text())["defects"]
# Defects that equal another valid policy: a key, and a part of what is then inferred for it.
POLICIES = {
    "backward-before-test": ("bad_loss", "backward"),
    "patience-off-by-one": ("patience", '"limit": 3'),
    "patience-never-reset": ("patience", '"reset": "never"'),
}
IN_CI = {"clip-before-unscale", "patience-never-reset", "scaler-not-restored"}


def run_loop(misstep, python, how, *arguments, declared):
    options = ["--case", how["case"], "--ranks", how["ranks"]]
    options += [f"--resume={how['resume']}"] if how["resume"] else []
    for key, value in how["trainer"].items() if declared else ():
        options += ["--set", f"trainer.{key}={json.dumps(value)}"]
    return misstep("test", *options, "--", python, PLANTED / "loop.py", *how["arguments"], *arguments)


def properties_in(done):
    return {finding["property"] for finding in done.report["findings"]}


def cases(names):
    return [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.full]) for name in names]


def one_name_for_each_control():
    names = sorted(DEFECTS, key=lambda name: name in IN_CI)
    return {json.dumps({**DEFECTS[name], "property": None}): name for name in names}.values()


@pytest.mark.parametrize("name", cases(one_name_for_each_control()))
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "inferred"])
def test_the_loop_is_sound_without_the_defect(misstep, python, name, declared):
    done = run_loop(misstep, python, DEFECTS[name], declared=declared)
    assert (done.code, properties_in(done)) == (0, set()), done.out


@pytest.mark.parametrize("name", cases(DEFECTS))
def test_a_defect_violates_the_declared_policy(misstep, python, name):
    done = run_loop(misstep, python, DEFECTS[name], "--defect", name, declared=True)
    assert DEFECTS[name]["property"] in properties_in(done), done.out


@pytest.mark.parametrize("name", cases(DEFECTS))
def test_a_defect_is_found_or_shows_as_its_policy_where_none_is_declared(misstep, python, name):
    done = run_loop(misstep, python, DEFECTS[name], "--defect", name, declared=False)
    if name in POLICIES:
        key, value = POLICIES[name]
        assert value in json.dumps(done.report["trainer"][key]), done.out
    else:
        assert DEFECTS[name]["property"] in properties_in(done), done.out
