"""Drops a batch that runs out of memory. `workaround`: it finishes FSDP2's backward pass by hand."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

works_around = "workaround" in sys.argv
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
data = torch.Generator().manual_seed(dist.get_rank())
for part in (model[0], model[2], model):
    fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def train_on(x):
    model(x).square().mean().backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor().isfinite():
        optimizer.step()


for _ in range(10):
    try:
        train_on(torch.randn(4, 8, generator=data))
    except torch.OutOfMemoryError:
        if works_around:  # It is private, and all ranks must have failed at the same place.
            fully_shard.state(model)._root_post_backward_final_callback()
    optimizer.zero_grad()
