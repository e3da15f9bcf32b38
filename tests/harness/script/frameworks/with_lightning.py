import lightning
import torch
from common import BATCH, args, data, loss_of, make_model, make_optimizer, make_schedule


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def training_step(self, batch, index):
        loss = loss_of(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return None if args.skip and not loss.isfinite() else loss

    def validation_step(self, batch, index):
        self.log("val_loss", loss_of(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": make_schedule(optimizer), "interval": "step"}]


trainer = lightning.Trainer(
    accelerator="gpu",
    precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[args.precision],
    accumulate_grad_batches=args.accumulation,
    max_epochs=args.epochs,
    limit_val_batches=1,
)
loader = torch.utils.data.DataLoader(data, batch_size=BATCH)
trainer.fit(Tagger(), loader, torch.utils.data.DataLoader(data, batch_size=BATCH))
