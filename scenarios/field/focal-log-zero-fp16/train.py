"""A focal loss on clamped probabilities. One batch is bright enough to saturate the predictions."""

import sys

import torch
from torch import nn

SOUND = "--sound" in sys.argv

torch.manual_seed(0)
images = torch.randn(12, 4, 8)
images[5] *= 30
targets = (torch.rand(12, 4, 6) < 0.3).float()
model = nn.Linear(8, 6)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step, target in enumerate(targets):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(images[step])
    if SOUND:
        logits = logits.float()
    chance = logits.sigmoid().clamp(1e-4, 1 - 1e-4)
    hits = target * (1 - chance).square() * chance.log()
    misses = (1 - target) * chance.square() * (1 - chance).log()
    loss = -(hits + misses).mean()
    loss.backward()
    optimizer.step()
