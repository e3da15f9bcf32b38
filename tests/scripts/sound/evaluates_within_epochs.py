"""Evaluation under inference mode before training and every five batches, also in the middle of a window."""

import torch
import torch.nn.functional as F

torch.manual_seed(2)
train = [(torch.randn(5, 6), torch.randint(2, (5,))) for _ in range(18)]
held_out = [(torch.randn(5, 6), torch.randint(2, (5,))) for _ in range(2)]
model = torch.nn.Sequential(torch.nn.Linear(6, 14), torch.nn.PReLU(), torch.nn.Linear(14, 2))
optim = torch.optim.Adamax(model.parameters())
warmup = torch.optim.lr_scheduler.LambdaLR(optim, lambda updates: min(1.0, (updates + 1) / 5))


def compute_loss(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@torch.inference_mode()
def evaluate():
    model.eval()
    value = torch.stack([compute_loss(batch) for batch in held_out]).mean().item()
    model.train()
    return value


for seen, batch in enumerate(train * 2):
    if seen % 5 == 0:
        print(f"{seen}: validation loss {evaluate():.3f}")
    compute_loss(batch).div(3).backward()
    if (seen + 1) % 3 == 0:
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optim.step()
            warmup.step()
        optim.zero_grad()
