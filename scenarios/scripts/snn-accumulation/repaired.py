"""train.py with a stable sigmoid, a step for the tail of each epoch, and a test of the gradient."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("-T", type=int, default=8, help="time steps")
parser.add_argument("-b", type=int, default=4, help="batch size")
parser.add_argument("--accumulation", type=int, default=8)
parser.add_argument("--detect-anomaly", action="store_true")
args = parser.parse_args()
EPOCHS = 4

torch.manual_seed(2020)
torch.autograd.set_detect_anomaly(args.detect_anomaly)


def surrogate(x):
    """A step forward, and a sigmoid's slope backward."""
    soft = torch.sigmoid(4 * x)
    return soft + ((x >= 0).float() - soft).detach()


class IFNode(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = 0.0

    def forward(self, currents):
        spikes = []
        for current in currents:
            self.v = self.v + current
            spikes.append(surrogate(self.v - 1))
            self.v = self.v * (1 - spikes[-1].detach())
        return torch.stack(spikes)


def reset_net(net):
    for module in net.modules():
        if isinstance(module, IFNode):
            module.v = 0.0


# Event counts for each recording, frame and pixel. Each epoch trains on the next T frames.
recordings = (torch.rand(40, EPOCHS * args.T, 32) < 0.3).float()
recordings[13, 3 * args.T - 1, 7] = 400  # A hot pixel.
labels = torch.randint(4, (40,))

net = nn.Sequential(nn.Linear(32, 48), IFNode(), nn.Linear(48, 4))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
bad_windows = 0

for epoch in range(EPOCHS):
    clips = TensorDataset(recordings[:, epoch * args.T : (epoch + 1) * args.T], labels)
    loader = DataLoader(clips, batch_size=args.b)
    train_loss = 0.0
    for i, (frames, label) in enumerate(loader):
        rates = net(frames.transpose(0, 1)).mean(0)
        loss = F.mse_loss(rates, F.one_hot(label, 4).float())
        train_loss += loss.item()
        window_start = i - i % args.accumulation
        loss = loss / min(args.accumulation, len(loader) - window_start)
        loss.backward()
        reset_net(net)
        if (i + 1) % args.accumulation == 0 or i + 1 == len(loader):
            if nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
                optimizer.step()
                bad_windows = 0
            else:
                bad_windows += 1
                if bad_windows > 2:
                    raise FloatingPointError("three windows in a row had a non-finite gradient")
            optimizer.zero_grad()
    print(f"epoch={epoch}, train_loss={train_loss / len(loader):.4f}")
