"""The gradients are cleared before every backward pass, so only a window's last batch is applied."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(96, 8), torch.randint(4, (96,)))
loader = DataLoader(dataset, batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _epoch in range(4):
    for i, (x, y) in enumerate(loader):
        loss = F.cross_entropy(model(x), y) / 4
        optimizer.zero_grad()
        loss.backward()
        if (i + 1) % 4 == 0:
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise FloatingPointError("the gradient is not finite")
            optimizer.step()
