"""Plain loops of many shapes, chosen by name. Each prints a digest of its weights and of its random state."""

import hashlib
import math
import os
import random
import sys
import time
import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BAD = 13
STEPS = 18


class Log(nn.Module):
    def forward(self, x):
        return x.abs().log()


class Length(nn.Module):
    def forward(self, x):
        return x + x.square().sum(1, keepdim=True).sqrt()


def network(hazard, width=16):
    torch.manual_seed(0)
    layers = [nn.Linear(width, width, bias=False), hazard, nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 4)]
    return nn.Sequential(*layers)


def batch(step, width=16, guilty=True):
    x, y = torch.randn(8, width) + random.Random(step).random(), torch.randint(4, (8,))
    if step == BAD and guilty:
        x[3] = 0
    return x, y


def report(net):
    digest = hashlib.sha256()
    for tensor in (*net.state_dict().values(), torch.get_rng_state()):
        digest.update(tensor.numpy().tobytes())
    print("digest", digest.hexdigest())


def accumulating(width=16, compiled=False):
    net = network(Length(), width)
    model = torch.compile(net, backend="aot_eager") if compiled else net
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(STEPS):
        x, y = batch(step, width)
        F.cross_entropy(model(x), y).div(4).backward()
        if step % 4 == 3:
            nn.utils.clip_grad_norm_(net.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    with open("weights.txt", "w") as file:
        file.write("trained")
    report(net)


def large():
    accumulating(width=1024)


def compiled():
    accumulating(compiled=True)


def skipping():
    net = network(Log())
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for step in range(STEPS):
        x, y = batch(step)
        loss = F.cross_entropy(net(x), y)
        if not torch.isfinite(loss) or step % 5 == 1:
            gone = weakref.ref(loss)
            del loss
            assert gone() is None
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 4 == 0:
            net.eval()
            F.cross_entropy(net(torch.randn(2, 16)), y[:2]).item()
            net.train()
    report(net)


def scaled(hazard=None, first_bad=STEPS, steps=STEPS):
    net = network(hazard or nn.ReLU())
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=2)
    for step in range(steps):
        x, y = batch(BAD if step >= first_bad else step)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(net(x), y)
        perplexity = (loss * 100).exp()
        assert perplexity.item() != 0
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    print("scale", scaler.get_scale())
    report(net)


def scaled_with_a_bad_loss():
    scaled(Log())


def scaled_with_bad_gradients():
    scaled(Length(), first_bad=BAD, steps=30)


def skipping_an_infinity():
    net = network(nn.ReLU())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(STEPS):
        x, y = batch(step)
        loss = -(net(x).sigmoid().mean(1) * x.abs().sum(1)).log().mean()
        if math.isfinite(loss.item()):
            loss.backward()
            optimizer.step()


def annealed():
    """The NaN depends on the step and on nothing in the batch."""
    net = network(nn.ReLU())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(STEPS):
        x, y = batch(step, guilty=False)
        logits = net(x)
        if step > 2:
            logits = logits / (BAD - step)
        F.cross_entropy(logits, y).backward()
        optimizer.step()


def label_first():
    """Unseeded, with a bare parameter, two models, and labels that are fetched before the model is called."""
    encoder, decoder, gain = nn.Linear(16, 16), nn.Linear(16, 4), nn.Parameter(torch.rand(()))
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters(), gain], 1e-2)
    for step in range(STEPS):
        x, target = torch.randn(8, 16), torch.rand(8, 4)
        target[3] *= -1 if step == BAD else 1
        loss = torch.xlogy(target, target / (gain * decoder(encoder(x))).softmax(1)).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def time_steps():
    """The model is called at each time step, and carries its state over from batch to batch."""

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.charge = nn.Linear(16, 4), torch.zeros(8, 4)

        def forward(self, x):
            self.charge = self.charge.detach() + 1
            return self.linear(x) / (self.charge - 12 * BAD - 7)

    net = Cell()
    optimizer = torch.optim.SGD(net.parameters(), 1e-2)
    for _ in range(STEPS):
        x = torch.randn(12, 8, 16)
        torch.stack([net(x[t]) for t in range(12)]).mean().backward()
        optimizer.step()


def adversarial():
    generator, critic = network(nn.ReLU()), nn.Sequential(nn.Linear(4, 1), Log())
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    for step in range(STEPS):
        critic(torch.randn(8, 4)).mean().backward()
        optimizers[0].step()
        (critic(generator(torch.randn(8, 16))).mean() / (BAD - step)).backward()
        optimizers[1].step()


def raising():
    net = network(Log())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(STEPS):
        x, y = batch(step)
        torch.distributions.Categorical(logits=net(x)).log_prob(y).mean().backward()
        optimizer.step()


def under_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        accumulating()


def half_adam():
    net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).half()
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(STEPS):
        x, y = batch(step)
        F.cross_entropy(net(x.half()), y).backward()
        optimizer.step()


def bad_data():
    net = network(nn.ReLU())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    data = torch.randn(STEPS * 8, 16)
    data[BAD * 8 + 3, 7] = float("nan")
    for x in torch.utils.data.DataLoader(data, 8):
        net(x).square().mean().backward()
        optimizer.step()


def prepared_in_the_loop():
    net = network(nn.ReLU())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    data = torch.randn(STEPS * 8, 16)
    data[BAD * 8 + 3] = 0
    for _, (x,) in enumerate(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), 8)):
        length = x.norm(dim=1, keepdim=True)
        x = x / length
        net(x).square().mean().backward()
        optimizer.step()


def prepared_in_the_call():
    net = network(nn.ReLU())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(STEPS):
        x, y = batch(step)
        F.cross_entropy(net(x.abs().log()), y).backward()
        optimizer.step()


def once():
    """A fault that leaves no trace in the batch, as faulty hardware does."""
    net = network(nn.ReLU())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(STEPS):
        x, y = batch(step, guilty=False)
        loss = F.cross_entropy(net(x), y)
        if step == BAD and not os.path.exists("struck"):
            open("struck", "w").close()
            loss = loss * float("nan")
        loss.backward()
        optimizer.step()


def distributed(hazard):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    net = nn.parallel.DistributedDataParallel(network(hazard))
    optimizer = torch.optim.SGD(net.parameters(), 1e-2)
    torch.manual_seed(rank)
    for step in range(STEPS):
        x, y = batch(step, guilty=rank == 1)
        loss = F.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
    # Gloo's thread aborts the process if it lets go of that last tensor while Python is shutting down.
    dist.barrier()
    time.sleep(0.3)
    dist.destroy_process_group()


def ranks_with_a_bad_loss():
    distributed(Log())


def ranks_with_a_bad_gradient():
    distributed(Length())


def spawned_rank(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    ranks_with_a_bad_gradient()


def spawned():
    torch.multiprocessing.spawn(spawned_rank, nprocs=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
