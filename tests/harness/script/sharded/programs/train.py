"""train.py LAYOUT [PRECISION] [MISTAKE] [saves]: a loop that is sound in every layout, unless a mistake is named."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from layouts import LAYOUTS, local
from model import share_of_batch

WINDOWS, ACCUMULATION, LIMIT, PATIENCE = 6, 2, 0.25, 2
words = set(sys.argv[2:])

dist.init_process_group("nccl")
layout = LAYOUTS[sys.argv[1]](next(iter(words & {"bf16", "fp16"}), "fp32"))
model, optimizer = layout.model, layout.optimizer
if "fp16" in words and "scaler-of-shard" not in words:
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    scaler = ShardedGradScaler(init_scale=256)
else:
    scaler = torch.GradScaler(init_scale=256, enabled="fp16" in words)


def state(window):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "window": window, **({} if "forgets-optimizer" in words else {"optimizer": moments})}


def save(window):
    import torch.distributed.checkpoint as dcp

    dcp.save(state(window), checkpoint_id=f"window-{window}")


def resume():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_model_state_dict, set_optimizer_state_dict

    whole = [each for each in Path().glob("window-*") if "takes-torn" in words or (each / ".metadata").exists()]
    if not whole:
        return 0
    dcp.load(loaded := state(0), checkpoint_id=max(whole))
    set_model_state_dict(model, loaded["model"])
    if "optimizer" in loaded:
        set_optimizer_state_dict(model, optimizer, loaded["optimizer"])
    return loaded["window"]


def own_norm():
    return torch.stack([local(each).norm() for each in layout.gradients()]).norm()


def clip():
    if "clip-of-shard" in words:
        norm = own_norm()
        for each in layout.gradients():
            local(each).mul_((LIMIT / norm).clamp(max=1))
        dist.all_reduce(norm)
        return norm
    return own_norm() if words & {"shard-skipped", "scaler-of-shard", "unguarded"} else layout.clip(LIMIT)


replica = 0 if "same-data" in words else int(os.environ["RANK"]) if "copies-drift" in words else layout.replica
replicas = dist.get_world_size() if "copies-drift" in words else layout.replicas
divisor = ACCUMULATION * (layout.replicas if "depends-on-ranks" in words else 1)
skips = 0
for window in range(resume() if "saves" in words else 0, WINDOWS):
    for batch in range(window * ACCUMULATION, (window + 1) * ACCUMULATION):
        with layout.reducing((batch + 1) % ACCUMULATION == 0):
            layout.backward(*share_of_batch(batch, replica, replicas), lambda loss: scaler.scale(loss / divisor))
    scaler.unscale_(optimizer)
    is_finite = bool(clip().isfinite()) or "unguarded" in words
    if is_finite or scaler.is_enabled():
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    skips = 0 if is_finite else skips + 1
    if skips > PATIENCE:
        sys.exit("the gradient stays bad")
    if "saves" in words and window % 2 == 1:
        save(window + 1)
dist.destroy_process_group()
