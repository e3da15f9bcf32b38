"""FSDP1 in fp16, with the GradScaler of a DDP script. `workaround`: it has a ShardedGradScaler."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

works_around = "workaround" in sys.argv
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
data = torch.Generator().manual_seed(dist.get_rank())
model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = (ShardedGradScaler if works_around else torch.GradScaler)("cpu", init_scale=256)

for _ in range(8):
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(4, 8, generator=data)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
