"""The first batch is all zeros, where a root has no gradient. The layers after it are recomputed before that shows."""

import torch
from on_device import device
from torch import nn
from torch.utils.checkpoint import checkpoint


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 8, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6))

    def forward(self, inputs):
        hidden = self.stem(inputs).square().sqrt()  # the culprit
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False, preserve_rng_state=False)
        return hidden


torch.manual_seed(0)
with device:
    model = Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    model((torch.randn(5, 4) * step).to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
