"""One rank catches an out-of-memory error and recovers alone, while the other waits for it."""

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
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def on_all_ranks(condition):
    vote = condition.float()
    dist.all_reduce(vote, dist.ReduceOp.MIN)
    return bool(vote)


for _epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        try:
            F.cross_entropy(model(x), y).backward()
        except torch.OutOfMemoryError:
            continue
        if not on_all_ranks(nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()):
            raise FloatingPointError("the gradient is not finite")
        optimizer.step()
dist.destroy_process_group()
