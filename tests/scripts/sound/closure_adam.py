"""Forward and backward run in a closure inside `optimizer.step`. An exception from it skips the batch."""

from functools import partial

import torch


class BadBatch(Exception):
    pass


def closure(x, y):
    optimizer.zero_grad()
    loss = torch.nn.functional.l1_loss(model(x), y)
    loss.backward()
    if not torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0).isfinite():
        raise BadBatch
    return loss


torch.manual_seed(4)
model = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
history = []
for points in torch.randn(36, 10, 3):
    try:
        history.append(optimizer.step(partial(closure, points, points.sin())).item())
    except BadBatch:
        print("skipping a batch")
print(len(history), history[-1:])
