"""No DataLoader and no optimizer: slices of a permutation, clipping by hand, and `p -= lr * p.grad`."""

import random

import torch

random.seed(2147)
g = torch.Generator().manual_seed(2147483647)
Xtr, Ytr = torch.randint(27, (100, 3), generator=g), torch.randint(27, (100,), generator=g)
C = torch.randn((27, 4), generator=g)
W1 = torch.randn((12, 30), generator=g) * 0.2
W2 = torch.randn((30, 27), generator=g) * 0.01
parameters = [C, W1, W2]
for p in parameters:
    p.requires_grad = True

order = list(range(len(Xtr)))
for epoch in range(3):
    random.shuffle(order)
    for i in range(0, len(order), 8):
        ix = order[i : i + 8]
        logits = torch.tanh(C[Xtr[ix]].view(-1, 12) @ W1) @ W2
        loss = -logits.log_softmax(1)[torch.arange(len(ix)), Ytr[ix]].mean()
        for p in parameters:
            p.grad = None
        loss.backward()

        norm = sum((p.grad**2).sum() for p in parameters) ** 0.5
        if not norm.isfinite():
            continue
        with torch.no_grad():
            for p in parameters:
                p -= 0.1 * min(1.0, 1.0 / norm.item()) * p.grad
    print(f"{epoch}: {loss.item():.4f}")
