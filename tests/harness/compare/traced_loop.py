"""traced_loop.py [WORD]...: eight samples in each update, on any number of ranks. Each word changes one thing."""

import math
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

words = set(sys.argv[1:])
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
accumulation = 2 if "accumulates" in words else 1


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(min=0) if "wrong-backward" in words else gradient  # wrong-backward


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(12, 36)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT / math.sqrt(12)
        later = torch.ones(5, 5).triu(1).bool()
        if "rewritten" in words:
            weights = (scores - 1e9 * later).exp()
            return weights / weights.sum(-1, keepdim=True) @ v
        return scores.masked_fill(later, -math.inf).softmax(-1) @ v


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(12, 20), nn.Linear(20, 12)

    def forward(self, x):
        x = self.up(Leaky.apply(x))
        x = F.silu(x) if "other-activation" in words else F.gelu(x)  # other-activation
        if "centres" in words:
            middle = x.mean(0)  # centres
            x = x - middle
        if "spreads" in words:
            x = x / (1 + 0 * x[:: 4 if ranks > 1 else 1].std(0))  # spreads
        if "late" in words and step >= 3:
            x = x * 1.5  # late
        return self.down(x)


torch.manual_seed(1 if "other-seed" in words else 0)
model = nn.Sequential(nn.Linear(6, 12), Attention(), nn.LayerNorm(12), Mixer(), nn.Linear(12, 4))
if ranks > 1:
    dist.init_process_group("gloo")
if "fsdp2" in words:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[3])
    fully_shard(model)
elif "tensor-parallel" in words:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(
        model[3], init_device_mesh("cpu", (ranks,)), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    rank, ranks = 0, 1
elif ranks > 1 and "by-hand" not in words:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.5 if "other-beta" in words else 0.9, 0.999))
for step in range(6):
    generator = torch.Generator().manual_seed(step)
    samples, labels = torch.randn(8, 5, 6, generator=generator), torch.randint(4, (8, 5), generator=generator)
    if "rewritten" in words and "fsdp2" not in words:
        with torch.no_grad():
            print(model(samples[:2] * 3).mean().item())
    if "unlabelled" in words and step == 2:
        labels[4:] = -100
    for x, y in zip(*(each.chunk(ranks)[rank].chunk(accumulation) for each in (samples, labels)), strict=True):
        if "other-scaling" in words:
            x = x / 2  # other-scaling
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in words):
            logits = model(x)
            loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())  # unlabelled
        if "spreads" in words and not loss.isfinite():
            sys.exit("the loss is not finite")
        if "rewritten" in words:
            print(logits.detach().abs().max().item())
        (loss / (1 if "summed" in words else accumulation)).backward()  # summed
    for parameter in model.parameters() if "by-hand" in words else ():
        dist.all_reduce(parameter.grad)  # by-hand
    if not words & {"by-hand", "tensor-parallel"}:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 if "other-clip" in words else 100)  # other-clip
    optimizer.step()  # other-beta
    optimizer.zero_grad()
