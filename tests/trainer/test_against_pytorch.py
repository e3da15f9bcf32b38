"""The trainer against Python PyTorch's own GradScaler, clipper, optimizers and schedules."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

BATCH, ACCUMULATION, UPDATES = 4, 2, 50
NAN_LOSSES, OVERFLOWS = [9, 60], [20, 22, 71]
WINDOWS = UPDATES + len(NAN_LOSSES) + len(OVERFLOWS)
ROWS = BATCH * ACCUMULATION * WINDOWS

# The largest difference in any weight after 50 updates. In fp16, one rounding that falls the other way is 1e-3 of an
# activation, and training amplifies it.
TOLERANCE = {"fp32": 1e-6, "fp16": 1e-3}

OPTIMIZERS = {
    "adamw": {"name": "adamw", "lr": 0.01, "betas": [0.85, 0.99], "weight_decay": 0.1},
    "sgd": {"name": "sgd", "lr": 0.1},
    "momentum": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "nesterov": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True},
}


def final_weights(misstep, scenario):
    folder = misstep.folder / f"kept-{len(list(misstep.folder.glob('kept-*')))}"
    entry = misstep.run({**scenario, "rerun": False}, "--history", folder).only
    assert entry["status"] == "passed"
    tensors = load_file(max(folder.glob("*.checkpoints/*.safetensors")))
    return entry, {name.removeprefix("model."): value for name, value in tensors.items() if name.startswith("model.")}


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def train_in_python(weights, inputs, labels, options, fp16, windows):
    weights = {name: value.clone().requires_grad_() for name, value in weights.items()}
    settings = {key: value for key, value in options.items() if key != "name"}
    optimizer = (torch.optim.AdamW if options["name"] == "adamw" else torch.optim.SGD)(weights.values(), **settings)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options["lr"], total_steps=windows, cycle_momentum=False)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=7, enabled=fp16)
    trace = []
    for batch in range(windows * ACCUMULATION):
        hidden = inputs[batch * BATCH : (batch + 1) * BATCH]
        with torch.autocast("cpu", torch.float16, enabled=fp16):
            for layer in ("layers.0", "layers.1", "head"):
                hidden = torch.nn.functional.linear(hidden, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
                hidden = hidden if layer == "head" else hidden.relu()
            loss = torch.nn.functional.cross_entropy(hidden, labels[batch * BATCH : (batch + 1) * BATCH])
        if fp16 and batch in NAN_LOSSES + OVERFLOWS:
            loss = loss * (float("nan") if batch in NAN_LOSSES else 2**40 / scaler.get_scale())
        scaler.scale(loss / ACCUMULATION).backward()
        if (batch + 1) % ACCUMULATION == 0:
            before, scale = weights["head.bias"].clone(), scaler.get_scale()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            trace.append((not torch.equal(before, weights["head.bias"]), scale))
    return trace, weights


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fifty_updates_match(misstep, optimizer, precision):
    fp16 = precision == "fp16"
    windows = WINDOWS if fp16 else UPDATES
    labels = np.arange(ROWS) % 3
    features = np.random.default_rng(0).normal(size=(ROWS, 10)) + np.eye(3, 10)[labels]
    np.savetxt(misstep.folder / "rows.csv", np.column_stack([features, labels]), delimiter=",")
    inputs = torch.tensor((features - features.mean(0)) / features.std(0), dtype=torch.float32)

    workload = {"data": "rows.csv", "shuffle": False, "batch_size": BATCH, "samples": BATCH * ACCUMULATION * windows}
    trainer = {"preset": "pytorch", "accumulation": ACCUMULATION, "checkpoint": {"every": windows}}
    _, initial = final_weights(misstep, {"workload": workload, "trainer": {**trainer, "optimizer": {"lr": 0}}})
    trainer |= {
        "precision": precision,
        "optimizer": OPTIMIZERS[optimizer],
        "schedule": {"name": "one_cycle"},
        "clip_norm": 0.5,
        "scaler": {"initial": 1024, "interval": 7},
    }
    faults = [{"kind": "nan_loss", "batch": NAN_LOSSES}, {"kind": "grad_overflow", "batch": OVERFLOWS}] if fp16 else []
    entry, ours = final_weights(misstep, {"workload": workload, "trainer": trainer, "faults": faults})
    trace, theirs = train_in_python(initial, inputs, torch.tensor(labels), OPTIMIZERS[optimizer], fp16, windows)

    assert [(window["applied"], window["scale"]) for window in entry["windows"]] == trace
    assert sum(applied for applied, _ in trace) == UPDATES
    assert largest_difference(initial, ours) > 0.05
    print("largest difference:", largest_difference(ours, theirs))
    assert largest_difference(ours, theirs) < TOLERANCE[precision]


@pytest.mark.parametrize("model", ["mlp", "lm"])
def test_ranks_accumulation_and_batch_size_give_the_same_updates(misstep, model):
    def weights(ranks, accumulation, batch_size, **policy):
        trainer = {"ranks": ranks, "accumulation": accumulation, "optimizer": OPTIMIZERS["sgd"], **policy}
        workload = {"model": model, "samples": 88, "batch_size": batch_size}
        return final_weights(misstep, {"workload": workload, "trainer": {**trainer, "checkpoint": {"every": 6}}})[1]

    whole = weights(1, 1, 16)
    assert largest_difference(whole, weights(1, 4, 4)) < 1e-6
    assert largest_difference(whole, weights(2, 2, 4)) < 1e-6
    # The control: a mean of means differs, but only where token counts do.
    assert (largest_difference(whole, weights(2, 2, 4, normalise="batches")) > 1e-4) == (model == "lm")
