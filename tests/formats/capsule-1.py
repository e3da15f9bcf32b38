import torch

torch.manual_seed(0)
net = torch.nn.Linear(3, 2, bias=False)
for step in range(8):
    x = torch.randn(4, 3)
    x[2] *= step != 5
    net.zero_grad()
    net(x).square().sum(1).sqrt().mean().backward()
