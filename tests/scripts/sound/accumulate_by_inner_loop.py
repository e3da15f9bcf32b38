"""One big batch cut into micro-batches by an inner loop, sampled by step, with a learning rate set by hand."""

import math

import torch
from torch.nn import functional as F

max_iters, warmup_iters, gradient_accumulation_steps = 12, 3, 3
learning_rate, min_lr, block_size = 6e-3, 6e-4, 8

torch.manual_seed(1337)
data = torch.randint(32, (2000,))
model = torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.Linear(16, 32, bias=False))
model[1].weight = model[0].weight
optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)


def get_batch():
    ix = torch.randint(len(data) - block_size - 1, (4 * gradient_accumulation_steps,))
    rows = torch.stack([data[i : i + block_size + 1] for i in ix])
    return rows[:, :-1], rows[:, 1:]


def get_lr(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / warmup_iters
    ratio = (it - warmup_iters) / (max_iters - warmup_iters)
    return min_lr + 0.5 * (1 + math.cos(math.pi * ratio)) * (learning_rate - min_lr)


iter_num = failures = 0
while iter_num < max_iters:
    for param_group in optimizer.param_groups:
        param_group["lr"] = get_lr(iter_num)
    X, Y = get_batch()
    for x, y in zip(X.chunk(gradient_accumulation_steps), Y.chunk(gradient_accumulation_steps)):
        loss = F.cross_entropy(model(x).view(-1, 32), y.reshape(-1)) / gradient_accumulation_steps
        loss.backward()
    if math.isfinite(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)):
        optimizer.step()
        iter_num += 1
    else:
        failures += 1
        if failures > 4:
            raise SystemExit("too many non-finite gradients")
    optimizer.zero_grad(set_to_none=True)
print(f"iter {iter_num}: loss {loss.item() * gradient_accumulation_steps:.4f}")
