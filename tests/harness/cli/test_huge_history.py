"""A history's header may declare any counts. The time to judge it follows from its events alone."""

import json

import pytest


@pytest.mark.parametrize("tail", ["step", "drop", "leak", "span"])
def test_windows_of_a_billion_batches_are_judged(misstep, root, tail):
    first, events = (root / "tests/formats/history-1.jsonl").read_text().split("\n", 1)
    header = json.loads(first)
    header["scenario"]["workload"].update(samples=10**8, batch_size=1, epochs=10**6)
    header["scenario"]["trainer"].update(accumulation=10**9, tail=tail)
    result = misstep("check", misstep.write("huge.jsonl", json.dumps(header) + "\n" + events))
    assert (result.code, result.only["batches_run"]) == (1, 6)
    assert result.only["properties"]["batch-used-once"] == "violated"
