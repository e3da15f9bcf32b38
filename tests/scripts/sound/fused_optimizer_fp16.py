"""Fused AdamW under a GradScaler, which unscales and skips inside the kernel. The schedule holds if the scale fell."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
data = [torch.randn(8, 16, device=device) for _ in range(12)]
targets = [torch.randn(8, 4, device=device) for _ in range(12)]
net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).to(device)
loss_fn = torch.nn.MSELoss()
opt = torch.optim.AdamW(net.parameters(), lr=1e-3, fused=True)
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=36)
scaler = torch.amp.GradScaler(device, init_scale=2.0**10, growth_interval=10)

for epoch in range(3):
    for batch, target in zip(data, targets):
        with torch.autocast(device_type=device, dtype=torch.float16):
            loss = loss_fn(net(batch), target)
        scaler.scale(loss).backward()
        scale_before = scaler.get_scale()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        if scaler.get_scale() >= scale_before:
            sched.step()
        if scaler.get_scale() < 1:
            raise RuntimeError("the loss scale has collapsed")
    print(epoch, loss.item(), sched.get_last_lr())
