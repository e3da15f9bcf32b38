"""Reentrant activation checkpointing, whose blocks run a backward pass inside the backward pass."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Residual(nn.Module):
    def __init__(self, width=16, depth=3):
        super().__init__()
        self.stem = nn.Linear(8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=True)
        return self.head(x)


torch.manual_seed(0)
model = Residual()
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(list(zip(torch.randn(48, 8), torch.randint(5, (48,)))), batch_size=4)

for epoch in range(3):
    for step, (x, y) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(x), y) / 3
        loss.backward()
        if step % 3 == 2:
            total_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if total_norm.isnan() or total_norm.isinf():
                print(f"epoch {epoch} step {step}: skipping")
            else:
                optimizer.step()
            optimizer.zero_grad()
