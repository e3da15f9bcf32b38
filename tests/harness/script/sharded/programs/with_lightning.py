"""with_lightning.py fsdp1|fsdp2|deepspeed [fp16]: Lightning sets the layout up. It has no guard but the scaler's."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from model import build, criterion, share_of_batch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build()

    def configure_model(self):
        if sys.argv[1] == "fsdp2":
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return criterion(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


strategies = {"fsdp1": "fsdp", "fsdp2": ModelParallelStrategy(2, 1), "deepspeed": "deepspeed_stage_2"}
rows = TensorDataset(*map(torch.cat, zip(*(share_of_batch(number, 0, 1) for number in range(16)), strict=True)))
lightning.Trainer(
    accelerator="gpu",
    devices=2,
    strategy=strategies[sys.argv[1]],
    precision="16-mixed" if "fp16" in sys.argv else "32-true",
    accumulate_grad_batches=2,
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
).fit(Module(), DataLoader(rows, 6))
