"""Two tasks share a trunk, and each goes backward by itself: the first with `retain_graph`, the second freeing it."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(14)
net = nn.ModuleDict({"trunk": nn.Linear(8, 16), "kind": nn.Linear(16, 3), "size": nn.Linear(16, 1)})
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)


def train_batch(x):
    shared = net["trunk"](x).relu()
    kind_loss = F.cross_entropy(net["kind"](shared), x[:, :3].argmax(1))
    size_loss = F.mse_loss(net["size"](shared), x.norm(dim=1, keepdim=True))
    optimizer.zero_grad()
    kind_loss.backward(retain_graph=True)
    (0.3 * size_loss).backward()
    if nn.utils.clip_grad_norm_(net.parameters(), 5.0).isfinite():
        optimizer.step()
    return kind_loss.item(), size_loss.item()


for x in torch.randn(30, 8, 8):
    losses = train_batch(x)
print(losses)
