import sys

import lightning
import torch
from cases import BATCH, Data, Network, loss_of

case, bad_batch = sys.argv[1], int(sys.argv[2])


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Network(case)

    def training_step(self, batch, index):
        loss = loss_of(case, self.net(batch["x"], batch["keep"]), batch["labels"], batch["frames"])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, devices=int(sys.argv[3]) if sys.argv[3:] else 1)
trainer.fit(Task(), torch.utils.data.DataLoader(Data(case, bad_batch), BATCH))
