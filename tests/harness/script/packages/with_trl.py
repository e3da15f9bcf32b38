"""TRL's SFTTrainer. `broken` leaves it as it comes, with no test of the gradient."""

import sys

from datasets import Dataset
from text import StopOnBadGradient, make_model, make_texts, make_tokenizer
from trl import SFTConfig, SFTTrainer

options = SFTConfig("out", per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=2, tf32=True)
trainer = SFTTrainer(
    make_model(),
    options,
    train_dataset=Dataset.from_dict({"text": make_texts(32)}),
    processing_class=make_tokenizer(),
    callbacks=[] if "broken" in sys.argv else [StopOnBadGradient()],
)
trainer.train()  # Here.
