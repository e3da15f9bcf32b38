"""The script of some stored samples. Its weights add up to a third, and its resume forgets the optimizer."""

import os

import torch

torch.manual_seed(0)
data = torch.randn(12, 4, 3)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters())
first = 0
if os.path.exists("last.pt"):
    weights, first = torch.load("last.pt")
    model.load_state_dict(weights)
for i in range(first, len(data)):
    (model(data[i]).square().mean() / 6).backward()
    if i % 2:
        optimizer.step()
        optimizer.zero_grad()
        torch.save((model.state_dict(), i + 1), "last.pt")
