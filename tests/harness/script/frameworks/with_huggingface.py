from common import BATCH, args, data, loss_of, make_model, make_schedule
from torch import nn
from transformers import Trainer, TrainingArguments


class Tagger(nn.Module):
    accepts_loss_kwargs = True

    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, x, labels, num_items_in_batch=None):
        return {"loss": loss_of(self.net(x), labels, reduction="sum") / num_items_in_batch}


class WarmingTrainer(Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = make_schedule(optimizer or self.optimizer)
        return self.lr_scheduler


options = TrainingArguments(
    output_dir="trainer-output",
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=args.accumulation,
    num_train_epochs=args.epochs,
    learning_rate=1e-3,
    fp16=args.precision == "fp16",
    bf16=args.precision == "bf16",
    use_cpu=args.precision == "bf16",
    save_strategy="epoch",
    save_total_limit=1,
    logging_steps=1,
)
trainer = WarmingTrainer(Tagger(), options, train_dataset=[{"x": x, "labels": y} for x, y in data])
trainer.train()
