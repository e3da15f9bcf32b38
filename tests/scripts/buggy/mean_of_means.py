"""Each batch is averaged over its own tokens, and those means are averaged, whatever their token counts."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
tokens = torch.randint(20, (48, 12))
labels = tokens.roll(-1, 1).masked_fill(torch.arange(12) >= torch.randint(1, 12, (48, 1)), -100)
loader = DataLoader(TensorDataset(tokens, labels), batch_size=4)
model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _epoch in range(4):
    for i, (x, y) in enumerate(loader):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / 4
        loss.backward()
        if (i + 1) % 4 == 0:
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise FloatingPointError("the gradient is not finite")
            optimizer.step()
            optimizer.zero_grad()
