"""Starts two DDP ranks by itself with `mp.spawn`, so it is run as one command, with no launcher."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn as nn
from torch.nn.parallel import DistributedDataParallel as DDP


def worker(rank, world_size, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    ddp_model = DDP(nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5)))
    loss_fn = nn.MSELoss()
    optimizer = torch.optim.Adam(ddp_model.parameters(), lr=1e-3)

    for _ in range(24):
        optimizer.zero_grad()
        loss_fn(ddp_model(torch.randn(8, 10)), torch.randn(8, 5)).backward()
        norms = [torch.zeros(1) for _ in range(world_size)]
        dist.all_gather(norms, nn.utils.clip_grad_norm_(ddp_model.parameters(), 1.0).reshape(1))
        if torch.cat(norms).isfinite().all():
            optimizer.step()
    dist.destroy_process_group()
    print(f"Finished on rank {rank}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(worker, args=(2, os.path.join(folder, "store")), nprocs=2, join=True)
