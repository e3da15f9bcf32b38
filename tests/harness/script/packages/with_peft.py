"""LoRA from PEFT, with activation checkpointing. `broken` keeps the graph of a batch that it skips."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from text import make_model, make_texts, make_tokenizer

model = get_peft_model(make_model(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
model.gradient_checkpointing_enable({"use_reentrant": False})
model.train()
tokenizer, texts = make_tokenizer(), make_texts(48)
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, 1e-3)
for start in range(0, len(texts), 2):
    batch = tokenizer(texts[start : start + 2], padding=True, return_tensors="pt", return_token_type_ids=False)
    loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss  # Here.
    if not loss.isfinite():
        if "broken" not in sys.argv:
            del loss
        continue
    loss.backward()
    if torch.nn.utils.clip_grad_norm_(trained, 1.0).isfinite():
        optimizer.step()
    optimizer.zero_grad()
