"""Every model trains on the device, in the precision that was asked for, and twice over with the same bits."""

import pytest

SCALER = {"initial": 256}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("model", ["mlp", "snn", "ctc", "detector", "lm"])
def test_model_trains(run_passing, model, precision):
    result = run_passing(
        workload={"model": model, "samples": 48, "dropout": 0.1, "batch_norm": model == "mlp"},
        trainer={"precision": precision, "accumulation": 4, "ema": 0.9, "scaler": SCALER},
    )
    assert result["precision"] == precision
    assert [window["applied"] for window in result["windows"]] == [True] * 3
    for name in ("accumulation-exact", "state-finite", "memory-released", "rerun-identical"):
        assert result["properties"][name] == "held", name


def test_recomputing_draws_the_same_dropout_masks(run_passing):
    def fingerprint(recomputes):
        workload = {"model": "lm", "samples": 16, "dropout": 0.3}
        return run_passing(workload=workload, trainer={"activation_checkpointing": recomputes})["fingerprint"]

    assert fingerprint(True) == fingerprint(False)


@pytest.mark.parametrize(("bad_loss", "per_batch"), [("backward", 0), ("drop_batch", 1)])
def test_host_waits_for_a_loss_only_to_act_on_it(run_passing, bad_loss, per_batch):
    result = run_passing(trainer={"precision": "fp16", "accumulation": 4, "bad_loss": bad_loss, "scaler": SCALER})
    assert result["host_syncs"] == len(result["windows"]) + per_batch * result["batches_run"]


def test_checkpoints_are_saved_from_the_device(run_passing):
    result = run_passing(workload={"batch_norm": True}, trainer={"accumulation": 4, "checkpoint": {"every": 2}})
    assert (result["checkpoints_saved"], result["checkpoints_refused"]) == (3, 0)
