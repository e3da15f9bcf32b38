"""Sharpness-aware minimisation: a first gradient only perturbs the weights, and a second one is applied."""

import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_

torch.manual_seed(42)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
base_optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
rho = 0.05

for inputs, targets in zip(torch.randn(20, 8, 8), torch.randint(3, (20, 8))):
    model.zero_grad()
    F.cross_entropy(model(inputs), targets).backward()
    norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
    if not norm.isfinite():
        continue
    old = [p.detach().clone() for p in model.parameters()]
    with torch.no_grad():
        for p in model.parameters():
            p.add_(p.grad * rho / (norm + 1e-12))

    model.zero_grad()
    F.cross_entropy(model(inputs), targets).backward()
    with torch.no_grad():
        for p, value in zip(model.parameters(), old):
            p.copy_(value)
    if clip_grad_norm_(model.parameters(), 1.0).isfinite():
        base_optimizer.step()
print("trained")
