"""A VAE whose loss has three terms, with an annealed weight on one, and dropout and noise from the global generator."""

import torch
import torch.nn.functional as F
from torch import nn, optim


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(20, 24), nn.ELU(), nn.Dropout(0.1), nn.Linear(24, 8))
        self.dec = nn.Sequential(nn.Linear(4, 24), nn.ELU(), nn.Linear(24, 20))

    def forward(self, x):
        mu, logvar = self.enc(x).chunk(2, dim=1)
        return self.dec(mu + torch.randn_like(mu) * (0.5 * logvar).exp()), mu, logvar


def loss_function(logits, x, mu, logvar, beta):
    bce = F.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp()) / len(x)
    return bce + beta * kld + 1e-3 * mu.abs().mean()


def train(epoch):
    skipped = 0
    for data in loader:
        optimizer.zero_grad()
        logits, mu, logvar = model(data)
        loss = loss_function(logits, data, mu, logvar, beta=min(1.0, epoch / 2))
        loss.backward()
        if torch.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 5.0)):
            optimizer.step()
        else:
            skipped += 1
    if skipped > len(loader) // 2:
        raise RuntimeError("most of the epoch was skipped")
    print(f"====> Epoch: {epoch} Loss: {loss.item():.4f}")


torch.manual_seed(1)
loader = torch.utils.data.DataLoader(torch.rand(96, 20).round(), batch_size=8, shuffle=True)
model = VAE()
optimizer = optim.Adam(model.parameters(), lr=1e-3)
for epoch in range(1, 4):
    train(epoch)
