"""A loop that trains for as many steps as each line of its input says, and answers with the time."""

import contextlib
import sys
import time

import torch
import torch.nn.functional as F
from small_tensors import SmallTensors
from torch import nn


def mlp():
    layers = [layer for _ in range(3) for layer in (nn.Linear(1000, 1000), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(1000, 10)), lambda: (torch.randn(64, 1000), torch.randint(10, (64,)))


def transformer():
    blocks = [nn.TransformerEncoderLayer(256, 4, 896, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(256, 256), *blocks, nn.Linear(256, 256), nn.Flatten(0, 1))
    return model, lambda: (torch.randint(256, (8, 32)), torch.randint(256, (8 * 32,)))


def small():
    return SmallTensors(), lambda: (torch.randn(8, 16), torch.randint(16, (8,)))


@contextlib.contextmanager
def tracing():
    from misstep.trace import Tracer

    tracer = Tracer()
    tracer.start()
    yield
    tracer.stop()


torch.manual_seed(0)
torch.set_num_threads(1)
net, draw = {"mlp": mlp, "transformer": transformer, "small": small}[sys.argv[1]]()
optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
MODES = {"plain": contextlib.nullcontext, "anomaly": lambda: torch.autograd.set_detect_anomaly(True), "trace": tracing}
print(sum(parameter.numel() for parameter in net.parameters()), flush=True)
for line in sys.stdin:
    mode, steps = line.split()
    began = time.process_time()
    with MODES[mode]():
        for _ in range(int(steps)):
            x, y = draw()
            loss = F.cross_entropy(net(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
    print((time.process_time() - began) / int(steps), flush=True)
