"""Summed token losses go backward as they are. The gradients are divided by the window's token count afterwards."""

import torch
from torch import nn

torch.manual_seed(5)
ids = torch.randint(25, (40, 4, 9))
labels = ids.roll(-1, -1).masked_fill(torch.arange(9) >= torch.randint(2, 9, (40, 4, 1)), -100)
model = nn.Sequential(nn.Embedding(25, 12), nn.LayerNorm(12), nn.Linear(12, 25))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
loss_fn = nn.CrossEntropyLoss(reduction="sum")
update_freq, sample_size = 4, 0

for i in range(len(ids)):
    loss = loss_fn(model(ids[i]).view(-1, 25), labels[i].view(-1))
    loss.backward()
    sample_size += labels[i].ne(-100).sum().item()
    if i % update_freq == update_freq - 1:
        for p in model.parameters():
            p.grad.data.mul_(1.0 / sample_size)
        if not torch.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 25.0)):
            raise FloatingPointError("gradients are NaN or Inf")
        optimizer.step()
        optimizer.zero_grad()
        sample_size = 0
print("done")
