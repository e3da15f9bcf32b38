"""A contrastive loss over two forward passes. It asks `clip_grad_norm_` to raise on a non-finite norm, on purpose."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
encoder = torch.nn.Sequential(torch.nn.Linear(12, 24), torch.nn.ReLU(), torch.nn.Linear(24, 8))
logit_scale = torch.nn.Parameter(torch.tensor(2.0))
params = [*encoder.parameters(), logit_scale]
optimizer = torch.optim.AdamW(params, lr=1e-3)

for x in torch.randn(32, 10, 12):
    a, b = (F.normalize(encoder(x + 0.1 * torch.randn_like(x)), dim=1) for _ in range(2))
    logits = logit_scale.exp() * a @ b.T
    matches = torch.arange(len(x))
    loss = (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    optimizer.step()
    with torch.no_grad():
        logit_scale.clamp_(0, 4.6)
print(f"loss {loss.item():.3f}")
