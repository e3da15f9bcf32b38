"""A static loss scale written by hand, with accumulation: multiply the loss, divide the gradients, test, clip."""

import torch
from torch import nn

LOSS_SCALE = 128.0
ACCUMULATE = 2
MAX_OVERFLOWS = 4

torch.manual_seed(31)
net = nn.Sequential(nn.Linear(10, 20), nn.Hardswish(), nn.Linear(20, 4))
opt = torch.optim.Adam(net.parameters(), lr=2e-3)
xs, ys = torch.randn(36, 6, 10), torch.randn(36, 6, 4)
overflows = 0

for k in range(36):
    with torch.autocast("cpu", dtype=torch.half):
        prediction = net(xs[k])
    loss = nn.functional.mse_loss(prediction.float(), ys[k]) / ACCUMULATE
    (loss * LOSS_SCALE).backward()
    if (k + 1) % ACCUMULATE:
        continue
    grads = [p.grad for p in net.parameters()]
    torch._foreach_div_(grads, LOSS_SCALE)
    if all(g.isfinite().all() for g in grads):
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        opt.step()
        overflows = 0
    else:
        overflows += 1
        if overflows == MAX_OVERFLOWS:
            raise OverflowError(f"the loss scale {LOSS_SCALE} is too high")
    opt.zero_grad()
