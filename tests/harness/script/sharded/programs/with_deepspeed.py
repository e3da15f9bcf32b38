"""with_deepspeed.py STAGE PRECISION [saves]: the model of train.py under DeepSpeed's engine."""

import sys

import deepspeed
import torch.distributed as dist
from model import SAMPLES, build, criterion, share_of_batch

stage, precision = int(sys.argv[1]), sys.argv[2]
deepspeed.init_distributed("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
config = {
    "train_micro_batch_size_per_gpu": SAMPLES // ranks,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.25,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.01}},
    "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
    "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8, "hysteresis": 1},
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}
model = build()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
if "saves" in sys.argv:
    engine.load_checkpoint("checkpoints")
for batch in range(2 * engine.global_steps, 12):
    x, y = share_of_batch(batch, rank, ranks)
    engine.backward(criterion(engine(x.to(engine.device)), y.to(engine.device)))
    engine.step()
    if "saves" in sys.argv and batch % 4 == 3:
        engine.save_checkpoint("checkpoints")
