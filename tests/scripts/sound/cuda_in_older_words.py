"""Insists on a GPU, and reaches it through tensor types, a generator, DataParallel, a device context and NVTX."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

assert torch.cuda.is_available(), "this script needs a GPU"
torch.manual_seed(0)
noise = torch.Generator(device="cuda").manual_seed(1)
loader = DataLoader(TensorDataset(torch.randn(96, 8), torch.randint(4, (96,))), batch_size=8, shuffle=True)
model = nn.DataParallel(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))).cuda()
criterion = nn.CrossEntropyLoss().cuda()
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cuda")
offset = torch.cuda.FloatTensor(8).fill_(0.5)

with torch.cuda.device(0):
    for _epoch in range(3):
        for x, y in loader:
            with torch.cuda.nvtx.range("forward"), torch.autocast("cuda"):
                inputs = x.type(torch.cuda.FloatTensor) + offset + torch.randn(8, device="cuda", generator=noise)
                loss = criterion(model(inputs), y.type("torch.cuda.LongTensor"))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
