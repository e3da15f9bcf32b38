"""L-BFGS, which evaluates its closure several times in a step. The closure raises on anything non-finite."""

import torch
from torch import nn

torch.manual_seed(123)
t = torch.linspace(-2, 2, 32).unsqueeze(1)
u = torch.sin(2 * t)
net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
lbfgs = torch.optim.LBFGS(net.parameters(), lr=0.3, max_iter=4, history_size=5)


def closure():
    lbfgs.zero_grad()
    mse = torch.mean((net(t) - u) ** 2)
    mse.backward()
    norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()
    if not (mse.isfinite() and norm < 1e4):
        raise ValueError(f"diverged: loss {mse.item()}, gradient norm {norm.item()}")
    return mse


for i in range(9):
    print("STEP:", i, lbfgs.step(closure).item())
