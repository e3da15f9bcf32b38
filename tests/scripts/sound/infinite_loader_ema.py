"""A diffusion-style loop by steps over an endless loader, with an EMA copy that moves only after an update."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader


def cycle(dl):
    while True:
        yield from dl


torch.manual_seed(0)
dl = cycle(DataLoader(torch.randn(50, 8), batch_size=5, shuffle=True))
denoiser = nn.Sequential(nn.Linear(9, 32), nn.Mish(), nn.Linear(32, 8))
ema = copy.deepcopy(denoiser).requires_grad_(False)
opt = torch.optim.Adam(denoiser.parameters(), lr=2e-3, betas=(0.9, 0.99))
train_num_steps, gradient_accumulate_every = 18, 2

for step in range(train_num_steps):
    total_loss = 0.0
    for _ in range(gradient_accumulate_every):
        x0 = next(dl)
        t, noise = torch.rand(len(x0), 1), torch.randn_like(x0)
        predicted = denoiser(torch.cat([(1 - t).sqrt() * x0 + t.sqrt() * noise, t], 1))
        loss = (predicted - noise).square().mean(1).mean() / gradient_accumulate_every
        total_loss += loss.item()
        loss.backward()

    if nn.utils.clip_grad_norm_(denoiser.parameters(), 1.0).isfinite():
        opt.step()
        with torch.no_grad():
            for average, current in zip(ema.parameters(), denoiser.parameters()):
                average.lerp_(current, 0.05)
    opt.zero_grad()
    if step % 6 == 0:
        print(f"loss: {total_loss:.4f}")
