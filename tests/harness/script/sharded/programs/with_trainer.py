"""with_trainer.py fsdp1|fsdp2|deepspeed [fp16]: the Trainer sets the layout up. It has no guard but the scaler's."""

import sys

import torch
from model import TOKENS, share_of_batch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

if sys.argv[1] == "deepspeed":
    sizes = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    zero = {"stage": 2, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    layout = {"deepspeed": {**sizes, "fp16": {"enabled": "auto"}, "zero_optimization": zero}}
else:
    layout = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": int(sys.argv[1][-1])}}
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=6,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    learning_rate=0.01,
    fp16="fp16" in sys.argv,
    save_strategy="no",
    disable_tqdm=True,
    **layout,
)
torch.manual_seed(7)
config = LlamaConfig(
    vocab_size=TOKENS, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": row, "labels": row} for number in range(16) for row in share_of_batch(number, 0, 1)[0]]
Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
