"""Catches an out-of-memory error, frees what the batch held, and goes on. Batches differ in length."""

import gc

import torch
from torch import nn


def forward_backward(model, frames, target):
    states, _ = model["lstm"](frames)
    loss = nn.functional.cross_entropy(model["out"](states[:, -1]), target)
    loss.backward()
    return loss.item()


def main():
    torch.manual_seed(0)
    model = nn.ModuleDict({"lstm": nn.LSTM(5, 12, batch_first=True), "out": nn.Linear(12, 4)})
    optimizer = torch.optim.Adam(model.parameters())
    ooms = 0
    for i in range(36):
        frames, target = torch.randn(4, 3 + i % 5, 5), torch.randint(4, (4,))
        optimizer.zero_grad()
        try:
            loss = forward_backward(model, frames, target)
        except RuntimeError as e:
            if not isinstance(e, torch.OutOfMemoryError) and "memory" not in str(e):
                raise
            loss = None
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        if loss is None:
            ooms += 1
            gc.collect()
            torch.cuda.empty_cache()
        elif nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    print(f"{ooms} batches ran out of memory")


main()
