"""An all-zero sample gives a NaN gradient once in each epoch, which the loop skips without a word."""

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
bad_in_a_row = 0

for _epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y) + 0.01 * logits.square().sum(1).sqrt().mean()
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
            bad_in_a_row = 0
        else:
            bad_in_a_row += 1
            if bad_in_a_row > 2:
                raise FloatingPointError("three bad gradients in a row")
