"""The smallest script that accumulates, to make a long history from. `careful` skips a bad gradient."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    for _ in range(4):
        (torch.nn.functional.mse_loss(model(torch.randn(2, 4)), torch.randn(2, 1)) / 4).backward()
    if "careful" not in sys.argv or model.weight.grad.isfinite().all():
        optimizer.step()
    optimizer.zero_grad()
