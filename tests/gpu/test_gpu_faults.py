"""Every kind of fault strikes on the device, and `safe` answers it. Batch 5 is in window 1."""

import re

import pytest

TRAINER = {"precision": "fp16", "accumulation": 4, "scaler": {"initial": 1024}}

# Each fault, the windows that it costs, and the weight that is left to the batch that it strikes.
ON_ONE_RANK = [
    ({"kind": "nan_loss"}, [], 0),
    ({"kind": "inf_loss"}, [], 0),
    ({"kind": "nan_activation"}, [], 0),
    ({"kind": "grad_overflow"}, [1], 0),
    ({"kind": "nan_grad"}, [1], 0),
    ({"kind": "inf_grad"}, [1], 0),
    ({"kind": "degenerate_batch", "how": "zeros"}, [], 0.25),
    ({"kind": "alloc_failure", "phase": "forward"}, [], 0.25),
    ({"kind": "alloc_failure", "phase": "backward"}, [], 0.25),
    ({"kind": "alloc_failure", "phase": "update"}, [1], 0),
]

# Each fault, and how the run ends.
ON_ONE_OF_TWO_RANKS = [
    ({"kind": "rank_drift", "what": "weights"}, "stopped"),
    ({"kind": "rank_drift", "what": "scale"}, "stopped"),
    ({"kind": "rank_short"}, "completed"),
    ({"kind": "rank_stall", "seconds": 0.5}, "completed"),
    ({"kind": "rank_kill"}, "crashed"),
]
RELAUNCHING = ["restart", "preempt"]
ON_THE_METRIC = ["nan_metric", "flat_metric"]


def name_of(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else None


@pytest.mark.parametrize(("fault", "skipped", "weight"), ON_ONE_RANK, ids=name_of)
def test_fault_costs_no_more_than_it_must(run_passing, fault, skipped, weight):
    result = run_passing(trainer=TRAINER, faults=[{**fault, "batch": 5}])
    assert result["faults"] == [{"kind": fault["kind"], "fired": 1}]
    assert result["outcome"] == "completed"
    assert result["skipped"] == skipped
    assert result["batches"][5]["weight"] == pytest.approx(weight, abs=1e-3)
    assert result["properties"]["memory-released"] == "held"


@pytest.mark.parametrize(("fault", "outcome"), ON_ONE_OF_TWO_RANKS, ids=name_of)
def test_fault_on_one_rank_hangs_no_other(run_passing, fault, outcome):
    result = run_passing(
        trainer={**TRAINER, "ranks": 2}, faults=[{**fault, "batch": 5, "rank": 1}], expect={"outcome": outcome}
    )
    assert result["faults"] == [{"kind": fault["kind"], "fired": 1}]
    assert result["properties"]["no-deadlock"] == "held"


@pytest.mark.parametrize("during", ["batch", "save"])
@pytest.mark.parametrize("kind", RELAUNCHING)
def test_restart_ends_as_an_unbroken_run(run_passing, kind, during):
    result = run_passing(trainer=TRAINER, faults=[{"kind": kind, "batch": 9, "during": during}])
    assert result["properties"]["resume-identical"] == "held"


def test_spike_is_skipped_where_that_is_asked_for(run_passing):
    result = run_passing(trainer={"spike": {"windows": 3}}, faults=[{"kind": "loss_spike", "batch": 5}])
    assert result["skipped"] == [5]


@pytest.mark.parametrize("kind", ON_THE_METRIC)
def test_metric_that_does_not_improve_stops_the_run(run_passing, kind):
    result = run_passing(
        workload={"samples": 32, "epochs": 8},
        trainer={"early_stop": {"patience": 2}},
        faults=[{"kind": kind, "batch": {"from": 8}}],
        expect={"outcome": "stopped", "reason": "early_stop"},
    )
    assert result["properties"]["patience-exact"] == "held"


def test_failed_backward_pass_leaves_a_partial_gradient_for_a_defect_to_keep(run_passing):
    result = run_passing(
        trainer={"accumulation": 4},
        defect="retry-counts-twice",
        faults=[{"kind": "alloc_failure", "phase": "backward", "batch": 5}],
        expect={"violated": ["accumulation-exact", "batch-used-once"]},
    )
    assert result["findings"][0]["window"] == 1


def test_every_kind_of_fault_is_tested(misstep):
    listing = misstep("list", "faults").out
    # test_gpu_memory.py has the limits.
    tested = {case[0]["kind"] for case in ON_ONE_RANK + ON_ONE_OF_TWO_RANKS}
    tested |= {"memory_limit", "loss_spike", *RELAUNCHING, *ON_THE_METRIC}
    assert set(re.findall(r"^(\w+)  ", listing, re.MULTILINE)) == tested
