"""A model of 5,000 small tensors, on which whatever is done for each tensor shows."""

from torch import nn


class SmallTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2500))

    def forward(self, x):
        return sum(layer(x) for layer in self.layers) / 50
