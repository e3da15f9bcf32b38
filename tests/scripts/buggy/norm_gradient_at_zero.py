"""An all-zero sample meets a square root, whose slope there is infinite. The NaN is born in backward, and applied."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(96, 8), torch.randint(4, (96,)))
dataset.tensors[0][42] = 0
loader = DataLoader(dataset, batch_size=8)
model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y) + 0.01 * logits.square().sum(1).sqrt().mean()
        loss.backward()
        optimizer.step()
