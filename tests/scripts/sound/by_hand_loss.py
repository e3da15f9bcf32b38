"""Bare tensors and no nn.Module: a squared error written by hand, and an assert on the gradient."""

import torch

torch.manual_seed(0)
X = torch.randn(320, 6)
y = X @ torch.arange(6.0) + 0.5

w = torch.zeros(6, requires_grad=True)
b = torch.zeros(1, requires_grad=True)
opt = torch.optim.Adam([w, b], lr=0.05)

for xb, yb in zip(X.split(8), y.split(8)):
    residual = xb @ w + b - yb
    loss = (residual**2).mean()
    opt.zero_grad()
    loss.backward()
    assert w.grad.isfinite().all() and b.grad.isfinite().all(), "gradient blew up"
    opt.step()

print(w.tolist(), b.item())
