"""Memory limits, on a model whose attention maps (64 MiB each) dwarf a GPU allocator's segments and workspaces."""

import pytest

# Off a GPU, such maps take long.
SLOW = [pytest.param(device, marks=pytest.mark.full) for device in ("standin", "cpu")]
pytestmark = pytest.mark.parametrize("device", ["cuda", *SLOW], indirect=True)

WORKLOAD = {"model": "lm", "samples": 48, "batch_size": 16, "length": 512, "width": 16, "depth": 2}


def limit(of_peak, **where):
    return {"kind": "memory_limit", "of_peak": of_peak, **where}


def test_clean_run_fits_in_its_own_peak(run_passing):
    clean = run_passing(workload=WORKLOAD, rerun=False)
    limited = run_passing(workload=WORKLOAD, rerun=False, faults=[limit(1)])
    assert [batch["state"] for batch in limited["batches"]] == ["ok"] * 3
    assert limited["fingerprint"] == clean["fingerprint"]
    assert limited["peak_bytes"] == clean["peak_bytes"] > 128 << 20


def test_limit_that_comes_late_is_not_met_from_the_cache(run_passing):
    result = run_passing(workload=WORKLOAD, faults=[limit(0.75, batch=1)])
    assert [batch["state"] for batch in result["batches"]] == ["ok", "split", "ok"]
    assert result["skipped"] == []
    assert result["properties"]["memory-released"] == "held"


def test_limit_ends_a_run_that_does_not_answer_it(run_passing):
    result = run_passing(
        workload=WORKLOAD, trainer={"oom": "stop"}, faults=[limit(0.75)], expect={"outcome": "out_of_memory"}
    )
    assert result["batches_run"] == 1


def test_graph_that_a_skip_keeps_is_found(run_passing):
    result = run_passing(
        defect="graph-kept-by-continue",
        faults=[{"kind": "nan_loss", "batch": 5}],
        expect={"violated": ["memory-released"]},
    )
    assert result["findings"][0]["batch"] == 6
