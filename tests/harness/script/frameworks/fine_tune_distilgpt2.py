"""Fine-tunes a pretrained language model with the Trainer, on rows of 12 tokens."""

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

NAME = "distilbert/distilgpt2"
tokens = AutoTokenizer.from_pretrained(NAME)(" ".join(f"Step {i} lowered the loss again." for i in range(40)))
rows = [tokens["input_ids"][start : start + 12] for start in range(0, 120, 12)]
options = TrainingArguments(
    output_dir="fine-tuned",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    save_strategy="no",
)
dataset = [{"input_ids": row, "labels": row} for row in rows]
Trainer(AutoModelForCausalLM.from_pretrained(NAME), options, train_dataset=dataset).train()
