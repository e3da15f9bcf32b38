"""Accumulation by the index within the epoch. The tail steps at full weight, and a bad loss costs its batch alone."""

import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(7)
accum_iter = 4
data_loader = DataLoader(TensorDataset(torch.randn(80, 10), torch.randint(3, (80,))), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 3))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters())

for epoch in range(4):
    accepted, updates = 0, 0
    for batch_idx, (inputs, labels) in enumerate(data_loader):
        loss = criterion(model(inputs), labels)
        if torch.isfinite(loss):
            loss.backward()
            accepted += 1
        del loss

        if ((batch_idx + 1) % accum_iter == 0 or batch_idx + 1 == len(data_loader)) and accepted:
            for param in model.parameters():
                param.grad /= accepted
            if torch.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 1.0)):
                optimizer.step()
                updates += 1
            optimizer.zero_grad()
            accepted = 0
    if updates == 0:
        raise RuntimeError(f"epoch {epoch} made no update")
    print(f"epoch {epoch}: {updates} updates")
