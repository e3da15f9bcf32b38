"""A model in half precision, whose gradients are copied to fp32 master weights under a hand-written dynamic scale."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).half()
master_params = [p.detach().float().requires_grad_() for p in model.parameters()]
optimizer = torch.optim.Adam(master_params, lr=1e-3)
loss_scale, good_steps = 1024.0, 0

for _ in range(36):
    x, y = torch.randn(8, 8).half(), torch.randint(4, (8,))
    loss = nn.functional.cross_entropy(model(x).float(), y)
    model.zero_grad()
    (loss * loss_scale).backward()

    if not all(p.grad.isfinite().all() for p in model.parameters()):
        loss_scale, good_steps = loss_scale / 2, 0
        if loss_scale < 1:
            raise FloatingPointError("minimum loss scale reached")
        continue
    for master, p in zip(master_params, model.parameters()):
        master.grad = p.grad.float() / loss_scale
    optimizer.step()
    for master, p in zip(master_params, model.parameters()):
        p.data.copy_(master.data)
    good_steps += 1
    if good_steps % 10 == 0:
        loss_scale *= 2
print(loss.item(), loss_scale)
