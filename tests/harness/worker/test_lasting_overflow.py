"""A `lasting` grad_overflow strikes until the loss scale is lower than it was."""

import json

import pytest

FAULT = {"kind": "grad_overflow", "batch": 2, "lasting": True}


def fp16(**scaler):
    return {"precision": "fp16", "scaler": {"initial": 16, **scaler}}


def struck(misstep, trainer, **fault):
    """Each rank and batch with a `fault` event, in a run of 8 batches."""
    workload = {"samples": 32 * trainer.get("ranks", 1), "batch_size": 4, "epochs": 1, "width": 8}
    scenario = {"rerun": False, "workload": workload, "trainer": trainer, "faults": [FAULT | fault]}
    history = misstep.folder / misstep.run(scenario, "--history", ".").only["history"]
    events = map(json.loads, history.read_text().splitlines())
    return sorted((event["rank"], event["batch"]) for event in events if event["type"] == "fault")


@pytest.mark.parametrize(
    ("trainer", "fault", "batches"),
    [
        pytest.param(fp16(), {}, [2], id="backs-off-at-once"),
        pytest.param(fp16(hysteresis=3), {}, [2, 3, 4], id="backs-off-late"),
        pytest.param(fp16(min=16), {}, [2, 3, 4, 5, 6, 7], id="never-backs-off"),
        pytest.param(fp16(hysteresis=2, interval=1), {}, [2, 3], id="stays-over-when-the-scale-grows-back"),
        pytest.param(fp16(hysteresis=3), {"batch": [2, 3]}, [2, 3, 4], id="strikes-a-batch-once"),
        pytest.param(fp16(hysteresis=3), {"lasting": False}, [2], id="not-lasting"),
        pytest.param(fp16(initial=1, hysteresis=3), {}, [2], id="scale-of-1"),
        pytest.param({"precision": "fp32"}, {}, [2], id="no-scale"),
    ],
)
def test_the_batches_that_it_strikes(misstep, trainer, fault, batches):
    assert struck(misstep, trainer, **fault) == [(0, batch) for batch in batches]


def test_it_stays_on_its_rank(misstep):
    assert struck(misstep, {**fp16(hysteresis=2), "ranks": 2}, rank=1) == [(1, 2), (1, 3)]


def test_it_is_refused_with_a_restart(misstep):
    result = misstep.run({"trainer": fp16(), "faults": [FAULT, {"kind": "restart", "batch": 3}]})
    assert result.code == 2
    assert "a lasting overflow cannot be carried over a restart" in result.err
