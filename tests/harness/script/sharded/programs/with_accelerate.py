"""with_accelerate.py fsdp1|fsdp2|deepspeed [fp16]: Accelerate sets the layout up. It has no guard but the scaler's."""

import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from model import build, criterion, share_of_batch
from torch.utils.data import DataLoader, TensorDataset

if sys.argv[1] == "deepspeed":
    plugin = {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=2)}
else:
    keys = {"use_orig_params": True} if sys.argv[1] == "fsdp1" else {}
    plugin = {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=int(sys.argv[1][-1]), **keys)}
precision = "fp16" if "fp16" in sys.argv else "no"
accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2, **plugin)
rows = TensorDataset(*map(torch.cat, zip(*(share_of_batch(number, 0, 1) for number in range(16)), strict=True)))
model = build()
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), DataLoader(rows, 6))
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(criterion(model(x), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()
