"""ZeRO 3 in bf16, told to skip a gradient that is not finite. `workaround`: it runs DeepSpeed's own test itself."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

works_around = "workaround" in sys.argv
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
data = torch.Generator().manual_seed(dist.get_rank())
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True, "check_grad_overflow": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01), config=config)

for _ in range(8):
    engine.backward(engine(torch.randn(4, 8, generator=data).bfloat16()).float().square().mean())
    if works_around:
        engine.optimizer.check_overflow()
    engine.step()
