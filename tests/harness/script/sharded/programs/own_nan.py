"""own_nan.py LAYOUT [loss|gradient|stops]: no guard, and one sample of the last rank's batch 5 turns non-finite."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
kind = sys.argv[2] if len(sys.argv) > 2 else "healthy"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 7, bias=False), nn.Linear(7, 3)

    def forward(self, x):
        hidden = self.first(x)
        length = hidden.square().sum(1, keepdim=True).sqrt()
        return self.last(hidden.tanh() + (length if kind == "gradient" else hidden / length))


torch.manual_seed(0)
model = Net()
if sys.argv[1] == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.first)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
else:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
generator = torch.Generator().manual_seed(rank)
for batch in range(8):
    x = torch.randn(4, 5, generator=generator)
    if kind != "healthy" and (batch, rank) == (5, ranks - 1):
        x[2] = 0
    loss = model(x).square().mean()
    if kind == "stops" and not loss.isfinite():
        sys.exit("the loss is not finite")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
if rank == 0:
    print("weights", torch.cat([each.detach().flatten() for each in weights]).double().sum().item().hex())
dist.destroy_process_group()
