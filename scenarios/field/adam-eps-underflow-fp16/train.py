"""Adam on a small classifier. One input is always zero, and so is the gradient of its weights."""

import sys

import torch
from torch import nn

SOUND = "--sound" in sys.argv

torch.manual_seed(0)
inputs = torch.randn(12, 4, 8).half()
inputs[..., 0] = 0
labels = torch.randint(3, (12, 4))
model = nn.Linear(8, 3)
if not SOUND:
    model.half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-8)

for step in range(12):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(inputs[step])
    loss = nn.functional.cross_entropy(logits.float(), labels[step])
    loss.backward()
    optimizer.step()
