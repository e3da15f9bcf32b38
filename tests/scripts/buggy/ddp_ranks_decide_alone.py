"""A rank with a bad gradient sends zeros and skips its own step, while the other rank takes it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(80, 8), torch.randint(4, (80,)))
loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
# The seed has given every rank the same weights.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        finite = all(p.grad.isfinite().all() for p in model.parameters())
        for p in model.parameters():
            if not finite:
                p.grad.zero_()
            dist.all_reduce(p.grad)
            p.grad /= dist.get_world_size()
        if finite:
            optimizer.step()
dist.destroy_process_group()
