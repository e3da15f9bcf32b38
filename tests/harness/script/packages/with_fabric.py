"""Lightning Fabric in fp16, with accumulation. `broken` clips the gradient while it is still scaled."""

import sys

import torch
from lightning_fabric import Fabric
from torch import nn

fabric = Fabric(accelerator="cuda", devices=1, precision="16-mixed")
fabric.seed_everything(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
data = torch.utils.data.TensorDataset(0.2 * torch.randn(192, 8), torch.randint(4, (192,)))
loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 16, shuffle=True))
for _ in range(3):
    for index, (inputs, labels) in enumerate(loader, 1):
        with fabric.no_backward_sync(model, enabled=index % 2 == 1):
            fabric.backward(nn.functional.cross_entropy(model(inputs), labels) / 2)
        if index % 2 == 1:
            continue
        if "broken" in sys.argv:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # Here.
        else:
            fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
