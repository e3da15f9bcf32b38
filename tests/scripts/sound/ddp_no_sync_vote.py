"""DDP with `no_sync` accumulation. Every rank always runs backward, and then the ranks vote on the step."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ACCUM = 3

dist.init_process_group("gloo")
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(96, 8), torch.randint(4, (96,)))
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=4, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
bad_in_a_row = 0

for epoch in range(3):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader):
        last = (i + 1) % ACCUM == 0
        with contextlib.nullcontext() if last else model.no_sync():
            loss = nn.functional.cross_entropy(model(x), y) / ACCUM
            loss.backward()
        if last:
            bad = (~nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()).int()
            dist.all_reduce(bad, op=dist.ReduceOp.MAX)
            if not bad:
                optimizer.step()
            optimizer.zero_grad()
            bad_in_a_row = bad_in_a_row + 1 if bad else 0
            if bad_in_a_row == 3:
                raise RuntimeError("three bad windows in a row")
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: {loss.item() * ACCUM:.3f}")
dist.destroy_process_group()
