"""A critic with a gradient penalty: `autograd.grad` with `create_graph` comes before the real backward pass."""

import torch
from torch import autograd, nn

LAMBDA = 10
torch.manual_seed(1)
critic = nn.Sequential(nn.Linear(4, 24), nn.Softplus(), nn.Linear(24, 1, bias=False))
opt = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.0, 0.9))


def gradient_penalty(real, fake):
    alpha = torch.rand(len(real), 1)
    mixed = (alpha * real + (1 - alpha) * fake).requires_grad_(True)
    (slopes,) = autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    return ((slopes.norm(2, dim=1) - 1) ** 2).mean()


for iteration in range(32):
    real, fake = torch.randn(16, 4) + 1, torch.randn(16, 4)
    wasserstein = critic(real).mean() - critic(fake).mean()
    cost = LAMBDA * gradient_penalty(real, fake) - wasserstein
    critic.zero_grad()
    cost.backward()
    if not nn.utils.clip_grad_norm_(critic.parameters(), 10.0).isfinite():
        raise RuntimeError(f"non-finite gradient at iteration {iteration}")
    opt.step()
print(f"distance {wasserstein.item():.3f}")
