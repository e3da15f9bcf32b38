"""Pulls pairs of embeddings together. One pair is the same item twice, so its distance is zero."""

import sys

import torch
from torch import nn

SOUND = "--sound" in sys.argv

torch.manual_seed(0)
left, right = torch.randn(2, 12, 4, 8)
right[5, 0] = left[5, 0]
model = nn.Linear(8, 8, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(12):
    optimizer.zero_grad()
    squares = model(left[step] - right[step]).square().sum(1)
    if SOUND:
        squares = squares.clamp_min(1e-12)
    loss = squares.sqrt().mean()
    loss.backward()
    optimizer.step()
