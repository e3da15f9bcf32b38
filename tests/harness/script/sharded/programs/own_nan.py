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
elif sys.argv[1].startswith("deepspeed"):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would be compiled first, which takes minutes.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    backend = sys.modules["deepspeed.comm.torch"].TorchBackend

    def waited(gather):
        """ZeRO 3 waits only for the last of several, and Gloo may finish them in any order."""

        def gather_at_once(*args, **kwargs):
            if (work := gather(*args, **kwargs)) is not None:
                work.wait()
            return work

        return gather_at_once

    backend.all_gather, backend.all_gather_into_tensor = map(
        waited, (backend.all_gather, backend.all_gather_into_tensor)
    )
    _, stage, precision = sys.argv[1].split("-")
    config = {
        "train_batch_size": 4 * ranks,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 20}},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    model, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
else:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
generator = torch.Generator().manual_seed(rank)
for batch in range(8):
    x = torch.randn(4, 5, generator=generator)
    if kind != "healthy" and (batch, rank) == (5, ranks - 1):
        x[2] = 0
    loss = model(x.to(next(model.parameters()).dtype)).square().mean()
    if kind == "stops" and not loss.isfinite():
        sys.exit("the loss is not finite")
    if sys.argv[1].startswith("deepspeed"):
        model.backward(loss)
        model.step()
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if sys.argv[1].startswith("deepspeed"):
    weights = list(map(deepspeed.utils.safe_get_full_fp32_param, model.parameters()))
    print(f"scheduled {model.lr_scheduler.last_batch_iteration + 1}\n" * (rank == 0), end="")
else:
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
if rank == 0:
    print("weights", torch.cat([each.detach().flatten() for each in weights]).double().sum().item().hex())
dist.destroy_process_group()
