"""Non-reentrant checkpointing of the trunk, and of the head with its loss, which is therefore computed twice."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
head = nn.Linear(16, 50)
weights = [*trunk.parameters(), *head.parameters()]
optimizer = torch.optim.RAdam(weights, lr=2e-3)


def head_loss(hidden, target):
    return nn.functional.cross_entropy(head(hidden), target)


def step(x, target):
    hidden = checkpoint_sequential(trunk, 2, x, use_reentrant=False)
    loss = checkpoint(head_loss, hidden, target, use_reentrant=False)
    if not loss.isfinite():
        return None
    optimizer.zero_grad()
    loss.backward()
    if not nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
        return None
    optimizer.step()
    return loss.item()


losses = []
for _ in range(36):
    losses.append(step(torch.randn(6, 8), torch.randint(50, (6,))))
    if losses[-4:] == [None] * 4:
        raise RuntimeError("four bad batches in a row")
print(losses[-1])
