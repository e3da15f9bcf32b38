"""DDP on NCCL with fp16 and a GradScaler, bucket views, a reduced metric, and evaluation on rank 0 alone."""

import os

import torch
import torch.distributed as dist
from torch import nn

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group(backend="nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
images, classes = torch.randn(24 * world_size, 4, 12), torch.randint(5, (24 * world_size, 4))
net = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 5)).cuda(local_rank)
model = nn.parallel.DistributedDataParallel(net, device_ids=[local_rank], gradient_as_bucket_view=True)
criterion = nn.CrossEntropyLoss().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
scaler = torch.amp.GradScaler(init_scale=2.0**12)

for i, (x, y) in enumerate(zip(images[rank::world_size], classes[rank::world_size])):
    with torch.amp.autocast("cuda"):
        loss = criterion(model(x.cuda()), y.cuda())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    # Each rank's scaler must see the same verdict, whatever happened to its gradients after the reduction.
    worst = torch.stack([p.grad.abs().max() for p in model.parameters()]).sum()
    dist.all_reduce(worst)
    if not worst.isfinite():
        net[0].bias.grad.fill_(float("inf"))
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()

    reduced = loss.detach().clone()
    dist.all_reduce(reduced)
    if i % 8 == 7:
        if rank == 0:
            with torch.no_grad():
                accuracy = (net(images[0].cuda()).argmax(1) == classes[0].cuda()).float().mean()
            print(f"{i}: loss {reduced.item() / world_size:.3f}, accuracy {accuracy.item():.2f}")
        dist.barrier()
dist.destroy_process_group()
