"""`misstep explore` on a user's script, where only the faults vary."""

import json
import sys

import pytest

LOOP = """
import torch

{seed}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.randn(18, 2, 4)):
    (model(batch).square().mean() / 3).backward()
    if step % 3 == 2:
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        else:
            {on_skip}
        optimizer.zero_grad()
"""


def explore(misstep, *arguments, seed="torch.manual_seed(0)", on_skip="pass"):
    misstep.write("project/train.py", LOOP.format(seed=seed, on_skip=on_skip))
    misstep.write("project/loop.json", {"command": [sys.executable, "train.py"]})
    return misstep("explore", "project/loop.json", "--out", "bug.json", *arguments)


def test_a_scripts_bug_is_shrunk_to_one_fault_and_runs_from_another_folder(misstep):
    assert explore(misstep, on_skip="continue").code == 1
    written = json.loads((misstep.folder / "bug.json").read_text())
    assert set(written) == {"about", "command", "directory", "faults"}
    assert [fault["batch"] for fault in written["faults"]] == [0]
    again = misstep("run", "bug.json")
    assert (again.code, again.only["properties"]["recovers"]) == (1, "violated")


@pytest.mark.full
def test_an_unseeded_script_is_searched_and_is_no_pass(misstep):
    done = explore(misstep, "--cases", 2, seed="")
    assert (done.code, done.report["explore"][0]["deterministic"]) == (3, False)
    assert [run["status"] for run in done.report["scenarios"]] == ["inconclusive", "passed"]
    assert "not deterministic" in done.out


@pytest.mark.full
def test_a_sound_script_survives_the_search(misstep):
    done = explore(misstep, "--cases", 40)
    assert done.code == 0, done.out
    (search,) = done.report["explore"]
    assert search["varied"] == {}
    assert all(search["places"][place] > 0 for place in ("window_first", "window_inside", "window_last", "endless"))
