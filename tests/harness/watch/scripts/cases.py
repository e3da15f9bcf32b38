"""Seven ways to a NaN. Each is a network, a loss outside it, and data that is ordinary but for one sample."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, STEPS, WIDTH, CLASSES = 8, 6, 16, 5
BAD_SAMPLE = 5


class Attention(nn.Module):
    def __init__(self, half=False):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)
        self.in_half = half

    def forward(self, x, keep):
        with torch.autocast("cpu", torch.float16, enabled=self.in_half):
            q = self.project(x)
            scores = q @ q.transpose(1, 2)  # attention-overflow
            visible = torch.ones(STEPS, STEPS, dtype=torch.bool).tril() & keep[:, None, :]
            weights = (scores / 4).masked_fill(~visible, float("-inf")).softmax(2)  # masked-row
            return (weights @ q).float()


class Normalise(nn.Module):
    def forward(self, x, keep):
        return x / (x.square().sum(2, keepdim=True).sqrt() + 1e-3)  # norm-at-zero


class Focal(nn.Module):
    def forward(self, x, keep):
        p = x.half().sigmoid().clamp(1e-4, 1 - 1e-4)
        return torch.log(1 - p).float()  # log-zero


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        e = torch.exp(-4 * ctx.saved_tensors[0])  # spiking
        return gradient * 4 * e / (1 + e) ** 2


class Neurons(nn.Module):
    def forward(self, x, keep):
        v, spikes = 0, []
        for t in range(STEPS):
            v = v / 2 + x[:, t]
            spikes.append(Spike.apply(v - 1))
            v = v * (1 - spikes[-1].detach())
        return torch.stack(spikes, 1)


class Network(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH, bias=False)
        blocks = {"norm-at-zero": Normalise, "log-zero": Focal, "spiking": Neurons}
        self.block = blocks[case]() if case in blocks else Attention(half=case == "attention-overflow")
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES))

    def forward(self, x, keep):
        return self.head(self.block(self.embed(x), keep))


def loss_of(case, logits, labels, frames):
    if case == "short-ctc":
        log_probs = logits.log_softmax(2).transpose(0, 1)
        return F.ctc_loss(log_probs, labels[:, :3], frames, torch.full_like(frames, 3))  # short-ctc
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())  # no-labels


class Data(torch.utils.data.Dataset):
    def __init__(self, case, bad_batch):
        self.case, self.bad_batch = case, bad_batch

    def __len__(self):
        return BATCH * (self.bad_batch + 3)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        x = torch.randn(STEPS, WIDTH, generator=generator)
        labels = torch.randint(1, CLASSES, (STEPS,), generator=generator)
        keep, frames = torch.ones(STEPS, dtype=torch.bool), STEPS
        if index // BATCH == self.bad_batch and self.case == "no-labels":
            labels[:] = -100
        if index == self.bad_batch * BATCH + BAD_SAMPLE:
            x *= {"norm-at-zero": 0, "log-zero": 30, "attention-overflow": 500, "spiking": 40}.get(self.case, 1)
            keep[0] = self.case != "masked-row"
            frames = 2
        return {"x": x, "keep": keep, "labels": labels, "frames": frames}
