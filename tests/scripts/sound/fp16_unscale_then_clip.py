"""The AMP recipe for CUDA with the older `torch.cuda.amp` names: accumulate, unscale, clip, step, update."""

import torch
from torch import nn
from torch.cuda.amp import GradScaler, autocast
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = False
device = torch.device("cuda:0")

dataset = TensorDataset(torch.randn(96, 16), torch.randint(10, (96,)))
loader = DataLoader(dataset, batch_size=8, shuffle=True, pin_memory=True)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 10)).to(device)
loss_fn = nn.CrossEntropyLoss().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = GradScaler()
iters_to_accumulate = 4

for epoch in range(4):
    for i, (samples, target) in enumerate(loader):
        samples, target = samples.to(device, non_blocking=True), target.to(device, non_blocking=True)
        with autocast():
            loss = loss_fn(model(samples), target) / iters_to_accumulate
        scaler.scale(loss).backward()
        if (i + 1) % iters_to_accumulate == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.2)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    print(f"epoch {epoch}: scale {scaler.get_scale()}, {torch.cuda.max_memory_allocated() >> 20} MiB")
