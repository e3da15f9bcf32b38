"""Trains a model, and takes turns through a socket: a byte starts a window, and its seconds go back.

usage: python timed_script.py lm|mlp|small ACCUMULATION SOCKET
On several ranks it shards the model with FSDP2, and rank 0 is timed.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import torch
from python_loop import LanguageModel
from small_tensors import SmallTensors
from torch import nn

name, accumulation, address = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.set_num_threads(1)
torch.manual_seed(0)
if name == "lm":
    model, x, y = LanguageModel(256, 4, 64), torch.randint(64, (8, 64)), torch.randint(64, (8 * 64,))
elif name == "small":
    model, x, y = SmallTensors(), torch.randn(8, 16), torch.randint(16, (8,))
else:
    layers = [layer for i in range(4) for layer in (nn.Linear(1024 if i else 16, 1024), nn.ReLU())]
    model, x, y = nn.Sequential(*layers, nn.Linear(1024, 4)), torch.randn(64, 16), torch.randint(4, (64,))
is_sharded, rank = "RANK" in os.environ, int(os.environ.get("RANK", "0"))
if is_sharded:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    for part in (*model.blocks, model):
        fully_shard(part)
    x = x.roll(rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)


def is_the_long_run():
    """Under a scenario with `batches`, misstep's clean run and its rerun come first."""
    if not is_sharded or "MISSTEP_RUN" not in os.environ:
        return True
    return bool(json.loads(Path(os.environ["MISSTEP_RUN"], "plan.json").read_text())["scenario"].get("batches"))


def on_all_ranks(goes_on):
    if is_sharded:
        torch.distributed.broadcast(goes_on := torch.tensor(bool(goes_on)), 0)
    return goes_on


with socket.socket(socket.AF_UNIX) as turns:
    # misstep's second run, for `rerun-identical`, finds nobody there and is not timed.
    timed = rank == 0 and is_the_long_run() and turns.connect_ex(address) == 0
    while on_all_ranks(not timed or turns.recv(1)):
        start = time.process_time()
        for _ in range(accumulation):
            (nn.functional.cross_entropy(model(x), y) / accumulation).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if timed:
            turns.sendall(f"{time.process_time() - start}\n".encode())
if is_sharded:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
