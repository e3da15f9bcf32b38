import sys
from pathlib import Path

import pytest

LOOP = [sys.executable, str(Path(__file__).with_name("options_loop.py"))]
HALVED = ["--batch", "4", "--accumulation", "2"]


def compare_scripts(misstep, **variants):
    """Each variant is a list of the script's options, which may end in more keys of its scenario."""
    files = []
    for name, options in variants.items():
        keys = options[-1] if options and isinstance(options[-1], dict) else {}
        command = LOOP + [word for word in options if isinstance(word, str)]
        files.append(misstep.write(f"{name}.json", {"command": command, **keys}))
    result = misstep("compare", *files, "--equivalent")
    return result, {pair["runs"][1]: pair for pair in result.report["comparisons"][0]["pairs"]}


def test_accumulation_is_equivalent_only_if_it_divides(misstep):
    result, pairs = compare_scripts(misstep, whole=[], halved=HALVED, summed=[*HALVED, "--summed"])
    assert result.code == 1
    assert (pairs["halved"]["verdict"], pairs["halved"]["updates_agreed"]) == ("equivalent", 12)
    assert (pairs["summed"]["cause"], pairs["summed"]["window"]) == ("batch_weights", 0)
    assert [run["samples_used"] for run in result.report["comparisons"][0]["runs"]] == [96] * 3


@pytest.mark.full
def test_ranks_agree_and_each_optimizer_is_compared(misstep):
    _, pairs = compare_scripts(
        misstep,
        whole=[],
        ranks=["--batch", "4", {"trainer": {"ranks": 2}}],
        beta1=[*HALVED, "--beta1", "0.85"],
        momentum=[*HALVED, "--head-momentum", "0.85"],
        struck=[{"faults": [{"kind": "nan_loss", "batch": 5}]}],
        longer=["--epochs", "2"],
    )
    assert {name: (pair["cause"], pair["window"]) for name, pair in pairs.items()} == {
        "ranks": (None, None),
        "beta1": ("optimizer", 1),
        "momentum": ("optimizer", 1),
        "struck": ("nonfinite", 5),
        "longer": ("updates", 12),
    }
    assert pairs["momentum"]["reason"].endswith("(optimizer 2 of 2)")


@pytest.mark.full
def test_scripts_that_were_ended_early_are_compared_as_far_as_both_went(misstep):
    early = ["--epochs", "1000", {"batches": 31}]
    result, pairs = compare_scripts(misstep, whole=early, halved=[*HALVED, *early])
    assert (result.code, pairs["halved"]["updates_agreed"]) == (0, 15)
    assert "before the scripts' own end" in pairs["halved"]["reason"]
    assert [run["samples_lost"] for run in result.report["comparisons"][0]["runs"]] == [0, 0]
