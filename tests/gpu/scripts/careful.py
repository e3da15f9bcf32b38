"""A sound loop in parts, for other scripts to vary."""

import os

import torch
from on_device import KIND, device
from torch import nn


def make_model(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 1)).to(device)


def plain_loss(model, inputs):
    return nn.functional.mse_loss(model(inputs), inputs[:, :1])


def train(model, loss_of=plain_loss, fp16=False, checkpoint=None, draws=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(KIND, init_scale=256, enabled=fp16)
    first = 0
    if checkpoint and os.path.exists(checkpoint):
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["window"] + 1
    for window in range(first, 8):
        for batch in range(2):
            seeded = torch.Generator().manual_seed(2 * window + batch)
            inputs = torch.randn(4, 8, device=device) if draws else torch.randn(4, 8, generator=seeded).to(device)
            with torch.autocast(KIND, torch.float16, enabled=fp16):
                loss = loss_of(model, inputs)
            scaler.scale(loss / 2).backward()
        if fp16 or all(weight.grad.isfinite().all() for weight in model.parameters()):
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if checkpoint:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "window": window}, checkpoint)
