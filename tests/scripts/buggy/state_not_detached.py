"""A leaky neuron's state is never reset or detached, and `retain_graph` hides it: the graph grows with each batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class LeakyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapse, self.readout = nn.Linear(8, 16), nn.Linear(16, 4)
        self.potential = 0.0

    def forward(self, x):
        self.potential = 0.5 * self.potential + self.synapse(x)
        return self.readout(self.potential.sigmoid())


torch.manual_seed(0)
dataset = TensorDataset(torch.randn(96, 8), torch.randint(4, (96,)))
loader = DataLoader(dataset, batch_size=8, shuffle=True)
model = LeakyNet()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward(retain_graph=True)
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise FloatingPointError("the gradient is not finite")
        optimizer.step()
