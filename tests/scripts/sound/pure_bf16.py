"""Weights, gradients and optimizer state all in bf16, with accumulation over four batches."""

import torch

torch.manual_seed(12)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Linear(32, 8)).to(torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
inputs = torch.randn(10, 4, 8, 16, dtype=torch.bfloat16)
labels = torch.randint(8, (10, 4, 8))

for window_inputs, window_labels in zip(inputs, labels):
    for x, y in zip(window_inputs, window_labels):
        loss = torch.nn.functional.cross_entropy(model(x).float(), y)
        loss.backward(torch.tensor(1 / len(window_inputs)))
    gnorm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    if gnorm < float("inf"):
        optimizer.step()
    optimizer.zero_grad()
    print(f"loss={loss.item():.3f} gnorm={gnorm:.3f}")
