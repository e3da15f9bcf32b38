"""A foreach optimizer with clipping by value, after a test of the gradients, and a one-cycle schedule."""

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

torch.manual_seed(8)
states, actions, returns = torch.randn(36, 8, 4), torch.randint(2, (36, 8, 1)), torch.randn(36, 8, 1)
policy_net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(policy_net.parameters(), lr=1e-3, amsgrad=True, foreach=True)
scheduler = OneCycleLR(optimizer, max_lr=1e-2, total_steps=len(states))


def optimize_model(state, action, expected):
    loss = nn.SmoothL1Loss()(policy_net(state).gather(1, action), expected)
    optimizer.zero_grad()
    loss.backward()
    # Clamping would turn an infinite element into a plausible one.
    if any(not p.grad.isfinite().all() for p in policy_net.parameters()):
        return False
    nn.utils.clip_grad_value_(policy_net.parameters(), 0.1)
    optimizer.step()
    scheduler.step()
    return True


print(sum(map(optimize_model, states, actions, returns)), "updates")
