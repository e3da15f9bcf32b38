"""Resumes if it can. `workaround`: it asks for the optimizer's state only if there is a checkpoint."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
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

can_resume = os.path.exists("checkpoint/.metadata")
if can_resume or not works_around:
    weights, moments = get_state_dict(model, optimizer)
if can_resume:
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id="checkpoint")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
for _ in range(8):
    model(torch.randn(4, 8, generator=data)).square().mean().backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor().isfinite():
        optimizer.step()
    optimizer.zero_grad()
