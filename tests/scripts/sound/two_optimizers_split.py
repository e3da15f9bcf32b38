"""One loss and two optimizers over separate parameters, which are clipped together and skip together."""

import torch
from torch import nn

torch.manual_seed(21)
backbone = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 10), nn.ReLU())
head = nn.Linear(10, 4)
optimizers = [
    torch.optim.SGD(backbone.parameters(), lr=1e-2, momentum=0.9),
    torch.optim.AdamW(head.parameters(), lr=1e-3),
]
everything = list(backbone.parameters()) + list(head.parameters())
batches = [(torch.randn(6, 12), torch.randint(4, (6,))) for _ in range(12)]

for epoch in range(3):
    for n, (x, y) in enumerate(batches, start=1):
        loss = nn.functional.cross_entropy(head(backbone(x)), y)
        (0.5 * loss).backward()
        if n % 2:
            continue
        healthy = nn.utils.clip_grad_norm_(everything, 1.0).isfinite()
        for optimizer in optimizers:
            if healthy:
                optimizer.step()
            optimizer.zero_grad()
    print(epoch, float(loss.detach()))
