"""On random fault plans, a preset does what the trainer that it models does."""

import json
import random
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
SCRIPTS = Path(__file__).with_name("frameworks")
PLANS = 20
EPOCHS = 3


def random_plan(generator, precision, batches):
    # Without a scaler a bad gradient poisons the weights and leaves little to compare, so it is rare there.
    kinds = (
        ["nan_loss", "inf_loss", "nan_grad", "inf_grad", "grad_overflow"]
        if precision == "fp16"
        else ["inf_loss"] * 5 + ["nan_loss"]
    )
    starts = generator.sample(range(batches), generator.randint(1, 4))
    return [
        {
            "kind": generator.choice(kinds),
            "batch": {"from": start, "to": min(start + generator.choice([0, 0, 1, 4]), batches - 1)},
        }
        for start in starts
    ]


def behaviour_of(entry):
    """Its windows up to the one that poisons it, and how and where it ended."""
    windows = []
    for window in entry["windows"]:
        weights = [(batch["batch"], batch["weight"] and round(batch["weight"], 4)) for batch in window["batches"]]
        windows.append((window["applied"], window["scale"], window["lr"] and round(window["lr"], 9), weights))
        if any(weight is None for _, weight in weights):
            break
    return windows, entry["outcome"], entry["batches_run"], entry["properties"]["state-finite"] == "violated"


@pytest.mark.parametrize(("precision", "accumulation", "batches"), [("fp16", 4, 10), ("fp32", 3, 8)])
@pytest.mark.parametrize("preset", ["pytorch", "lightning", "huggingface", "speechbrain"])
def test_skips_scales_weights_schedule_and_stops(misstep, frameworks_python, preset, precision, accumulation, batches):
    generator = random.Random(f"{preset} {precision}")
    plans = {"faults": [random_plan(generator, precision, batches * EPOCHS) for _ in range(PLANS)]}
    options = f"--precision {precision} --accumulation {accumulation} --batches {batches} --epochs {EPOCHS}".split()
    real = misstep.run(
        {"command": [str(frameworks_python), str(SCRIPTS / f"with_{preset}.py"), *options], "matrix": plans}
    )
    trainer = {
        "preset": preset,
        "precision": precision,
        "accumulation": accumulation,
        "schedule": {"name": "warmup", "warmup": 100},
    }
    workload = {"samples": 64 * batches, "batch_size": 64, "epochs": EPOCHS}
    model = misstep.run({"trainer": trainer, "workload": workload, "rerun": False, "matrix": plans})
    for plan, ours, theirs in zip(plans["faults"], model.report["scenarios"], real.report["scenarios"], strict=True):
        assert behaviour_of(ours) == behaviour_of(theirs), plan
    assert len({repr(behaviour_of(entry)) for entry in real.report["scenarios"]}) > (
        PLANS // 2 if precision == "fp16" else 1
    )


@pytest.mark.parametrize("preset", ["deepspeed", "megatron"])
def test_a_scaler_follows_its_real_class(misstep, frameworks_python, preset):
    generator = random.Random(preset)
    patterns = [[generator.random() < share for _ in range(40)] for share in [0.1, 0.3, 0.5, 0.7] * 10]
    real = subprocess.run(
        [frameworks_python, SCRIPTS / "real_scalers.py", preset],
        input=json.dumps(patterns),
        capture_output=True,
        text=True,
    )
    if real.returncode == 77:
        pytest.skip(f"{preset} is not installed")
    assert real.returncode == 0, real.stderr
    plans = [[{"kind": "inf_grad", "batch": batch} for batch, bad in enumerate(pattern) if bad] for pattern in patterns]
    trainer = {"preset": preset, "precision": "fp16", "scaler": {"initial": 16, "interval": 3}}
    model = misstep.run(
        {
            "trainer": trainer,
            "workload": {"samples": 64 * 40, "batch_size": 64},
            "rerun": False,
            "matrix": {"faults": plans},
        }
    )
    ours = [
        [[window["scale"] for window in entry["windows"]], entry["outcome"] == "stopped"]
        for entry in model.report["scenarios"]
    ]
    assert ours == json.loads(real.stdout.splitlines()[-1])
