"""on_ranks.py LAYOUT [MISTAKE]: a compiled model under DDP or FSDP2."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


layout, *words = sys.argv[1:]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(Block(8, 8), Block(8, 8), nn.Linear(8, 4))
if layout == "ddp":
    model = torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
else:
    mesh = init_device_mesh("cpu", (ranks,))
    for block in model[:2]:
        block.compile(backend="aot_eager")
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

skips = 0
for inputs, targets in zip(torch.randn(12, 8, 8), torch.randint(4, (12, 8)), strict=True):
    loss = F.cross_entropy(model(inputs[rank::ranks]), targets[rank::ranks])
    if "skips-alone" in words and not loss.isfinite():
        continue
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 10)
    is_bad = ((norm if layout == "ddp" else norm.full_tensor()) + loss.detach()).isfinite().logical_not().int()
    dist.all_reduce(is_bad)
    skips = skips + 1 if is_bad else 0
    if not is_bad or "unguarded" in words:
        optimizer.step()
    optimizer.zero_grad()
    if skips > 2:
        sys.exit("the gradient stays bad")
dist.destroy_process_group()
