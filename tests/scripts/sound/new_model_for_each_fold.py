"""Cross-validation: each fold has a model and an optimizer of its own."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features, labels = torch.randn(96, 8), torch.randint(4, (96,))

for fold in range(3):
    kept = torch.arange(96) % 3 != fold
    loader = DataLoader(TensorDataset(features[kept], labels[kept]), batch_size=8)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for _epoch in range(2):
        for index, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if index % 2 == 1:
                if all(p.grad.isfinite().all() for p in model.parameters()):
                    optimizer.step()
                optimizer.zero_grad()
