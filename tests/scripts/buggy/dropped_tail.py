"""The two batches after an epoch's last full window are computed and then cleared."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(80, 8), torch.randint(4, (80,)))
loader = DataLoader(dataset, batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _epoch in range(4):
    model.zero_grad()
    for i, (x, y) in enumerate(loader):
        loss = F.cross_entropy(model(x), y) / 4
        loss.backward()
        if (i + 1) % 4 == 0:
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise FloatingPointError("the gradient is not finite")
            optimizer.step()
            optimizer.zero_grad()
