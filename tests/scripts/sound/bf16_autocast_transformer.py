"""A transformer under bf16 autocast with a disabled GradScaler, so that the loop tests the norm itself."""

import torch
from torch import nn

config = {"dtype": torch.bfloat16, "steps": 32, "clip": 1.0, "seed": 0, "max_skips": 5}
torch.manual_seed(config["seed"])

model = nn.Sequential(
    nn.Embedding(24, 16),
    nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True),
    nn.Linear(16, 24),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.SequentialLR(
    optimizer,
    [
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
    ],
    milestones=[4],
)
scaler = torch.amp.GradScaler("cpu", enabled=config["dtype"] == torch.float16)
skips = 0

for step in range(config["steps"]):
    tokens = torch.randint(24, (4, 6))
    with torch.autocast("cpu", dtype=config["dtype"]):
        loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens.flip(1))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    if nn.utils.clip_grad_norm_(model.parameters(), config["clip"]).isfinite():
        scaler.step(optimizer)
        scheduler.step()
    else:
        skips += 1
    scaler.update()
    optimizer.zero_grad()
    if skips > config["max_skips"]:
        print(f"stopping at step {step}")
        break
