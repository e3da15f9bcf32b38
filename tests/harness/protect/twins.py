"""Trains each kind of loop plainly, and then under `misstep.protect()`. Prints what the runs ended with, as JSON."""

import hashlib
import json
import logging
import math
import sys

import misstep
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as rates

WINDOWS, BAD_WINDOW = 14, 10


def adamw(**options):
    return lambda model: [optim.AdamW(model.parameters(), 0.01, **options)]


def one_cycle(optimizer):
    return rates.OneCycleLR(optimizer, 0.01, total_steps=WINDOWS + 1)


def warm_up_then_cosine(optimizer):
    parts = [rates.LinearLR(optimizer, total_iters=3), rates.CosineAnnealingLR(optimizer, WINDOWS)]
    return rates.SequentialLR(optimizer, parts, [3])


class Halving(rates.LRScheduler):
    def get_lr(self):
        return [rate * 0.9**self.last_epoch for rate in self.base_lrs]

    def step(self):
        super().step()


KINDS = {
    "sgd": {"make": lambda model: [optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)]},
    "adamw": {},
    "fused": {"make": adamw(fused=True)},
    "two-optimizers": {"make": lambda m: [optim.Adam(m[:2].parameters()), optim.SGD(m[2:].parameters(), 0.1, 0.9)]},
    "closure": {"closure": True},
    "l-bfgs": {"make": lambda model: [optim.LBFGS(model.parameters(), 0.1, max_iter=3)], "closure": True},
    "accumulation": {"accumulation": 3},
    "zeroes-in-place": {"set_to_none": False},
    "clipped": {"clip": 0.1},
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "fp16-fused": {"dtype": torch.float16, "make": adamw(fused=True)},
    "one-cycle": {"schedule": one_cycle},
    "sequential": {"schedule": warm_up_then_cosine},
    "own-scheduler": {"schedule": Halving},
    "each-epoch": {"schedule": Halving, "schedules_every": BAD_WINDOW + 1},
}


def digest(tensors):
    return hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()[:12]


def train(fault, by_hand, make=None, closure=False, accumulation=1, set_to_none=True, clip=None, dtype=None, **more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5))
    optimizers = (make or adamw())(model)
    scheduler = more.get("schedule", lambda _: None)(optimizers[0])
    every = more.get("schedules_every", 1)
    # It starts too high, and so overflows as a real run does.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, enabled=dtype is torch.float16)

    def gradient(batches, is_bad):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none)
        for index, (x, y) in enumerate(batches):
            strikes = is_bad and index == len(batches) // 2
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = F.cross_entropy(model(x * (math.nan if strikes and fault == "input" else 1)), y)
            scaler.scale(loss * (1e4 if strikes and fault == "spike" else 1)).backward()
        if is_bad and fault == "gradient":
            model[3].bias.grad[0] = math.inf
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        return loss

    for window in range(WINDOWS):
        batches = [(torch.randn(8, 6), torch.randint(3, (8,))) for _ in range(accumulation)]
        is_bad = fault is not None and window == BAD_WINDOW
        is_left_out = is_bad and by_hand
        if is_left_out:
            scaler.update(scaler.get_scale() / 2)
        elif closure:
            optimizers[0].step(lambda batches=batches, is_bad=is_bad: gradient(batches, is_bad))
        else:
            gradient(batches, is_bad)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        if scheduler and (window + 1) % every == 0 and (every > 1 or not is_left_out):
            scheduler.step()
        if not is_left_out:
            average.update_parameters(model)
    return {
        "weights": digest(model.parameters()),
        "buffers": digest(model.buffers()),
        "average": digest(average.parameters()),
        "rate": optimizers[0].param_groups[0]["lr"],
        "scale": scaler.get_scale(),
        "is_finite": all(each.isfinite().all() for each in model.parameters()),
    }


class Lines(logging.Handler):
    def emit(self, record):
        lines.append(record.getMessage())


if __name__ == "__main__":
    lines, results = [], {}
    logging.getLogger("misstep").addHandler(Lines())
    for name, kind in KINDS.items():
        results[name] = {"plain": train(None, False, **kind), "by hand": train("input", True, **kind)}
    for name, kind in KINDS.items():
        for fault in (None, "input", "gradient", "spike"):
            misstep.protect(spike={"factor": 100, "windows": 4}, out=f"{sys.argv[1]}/{name}-{fault}")
            lines.clear()
            results[name][fault or "healthy"] = {"end": train(fault, False, **kind), "log": list(lines)}
    print(json.dumps(results))
