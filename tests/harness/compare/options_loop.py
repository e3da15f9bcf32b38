"""A small regression loop whose batching and optimizers are chosen on the command line."""

import argparse
import os

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--summed", action="store_true")
parser.add_argument("--beta1", type=float, default=0.9)
parser.add_argument("--head-momentum", type=float, default=0.9)
parser.add_argument("--epochs", type=int, default=1)
options = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
torch.manual_seed(0)
inputs, targets = torch.randn(96, 8), torch.randn(96, 1)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizers = [
    torch.optim.AdamW(model[0].parameters(), betas=(options.beta1, 0.999)),
    torch.optim.SGD(model[2].parameters(), lr=0.01, momentum=options.head_momentum),
]
if ranks > 1:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)

for _ in range(options.epochs):
    batches = zip(inputs[rank::ranks].split(options.batch), targets[rank::ranks].split(options.batch), strict=True)
    for number, (x, y) in enumerate(batches, start=1):
        loss = torch.nn.functional.mse_loss(model(x), y)
        (loss if options.summed else loss / options.accumulation).backward()
        if number % options.accumulation == 0:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
