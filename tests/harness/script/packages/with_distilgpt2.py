"""The Trainer on a pretrained model. `broken` leaves it as it comes. A number is how many rows it trains on."""

import os
import sys

from text import StopOnBadGradient
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

NAME = "distilbert/distilgpt2"
ROWS = next((int(word) for word in sys.argv[1:] if word.isdigit()), 2003)

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [
    tokenizer(f"Step {row} lowered the loss again, and nothing went wrong. " * 3).input_ids[:32] for row in range(ROWS)
]
options = TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=1, save_steps=100
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(NAME),
    options,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[] if "broken" in sys.argv else [StopOnBadGradient()],
)


@trainer.model.register_forward_pre_hook
def count_batch(*_):
    with open(os.environ.get("COUNT_BATCHES_IN", os.devnull), "a") as file:
        file.write(".")


trainer.train()  # Here.
