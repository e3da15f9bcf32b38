"""Clipping by hand through `.grad.data`, a skip for finite spikes too, and PyTorch's own averaged model."""

import math

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def clip_gradient(model, clip):
    total = math.sqrt(sum(p.grad.data.double().norm().item() ** 2 for p in model.parameters()))
    if total > clip:
        for p in model.parameters():
            p.grad.data.mul_(clip / total)
    return total


torch.manual_seed(77)
model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.ReLU(), torch.nn.Linear(12, 1))
averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
optimizer = torch.optim.Adadelta(model.parameters())
SKIP_THRESHOLD = 400.0

for epoch in range(3):
    for x in torch.randn(12, 10, 6):
        optimizer.zero_grad()
        error = model(x).squeeze(1) - x.prod(1)
        loss = error.dot(error) / len(x)
        loss.backward()
        if clip_gradient(model, 0.5) < SKIP_THRESHOLD:
            optimizer.step()
            averaged.update_parameters(model)
    print(epoch, averaged.n_averaged.item())
