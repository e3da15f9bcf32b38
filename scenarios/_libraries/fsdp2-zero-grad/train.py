"""Gives a window up when a loss is not finite. `workaround`: every batch is reduced, so none waits unsharded."""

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

for _ in range(8):
    for batch in range(2):
        model.set_requires_gradient_sync(batch == 1 or works_around)
        loss = model(torch.randn(4, 8, generator=data)).square().mean()
        is_bad = (~loss.isfinite()).int()
        dist.all_reduce(is_bad)
        if is_bad:
            del loss
            model.reshard()
            break
        (loss / 2).backward()
    else:
        if nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor().isfinite():
            optimizer.step()
    optimizer.zero_grad()
