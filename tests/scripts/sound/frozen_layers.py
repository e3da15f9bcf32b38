"""Fine-tuning with a frozen first layer and BatchNorm, an unused head, and a layer that is unfrozen after an epoch."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.layer4 = nn.Linear(16, 16)
        self.old_fc = nn.Linear(16, 100)
        self.fc = nn.Linear(16, 2)

    def forward(self, x):
        with torch.no_grad():
            x = self.stem(x)
        return self.fc(self.layer4(x).relu())


torch.manual_seed(0)
model = Net()
model.stem.eval().requires_grad_(False)
model.layer4.requires_grad_(False)
optimizer = torch.optim.Adam(filter(lambda p: p.requires_grad, model.parameters()), lr=1e-2)
loader = torch.utils.data.DataLoader([(torch.randn(10), i % 2) for i in range(80)], batch_size=8, shuffle=True)

for epoch in range(4):
    if epoch == 1:
        model.layer4.requires_grad_(True)
        optimizer.add_param_group({"params": model.layer4.parameters(), "lr": 1e-3})
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        if all(p.grad is None or p.grad.isfinite().all() for p in model.parameters()):
            optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.3f}")
