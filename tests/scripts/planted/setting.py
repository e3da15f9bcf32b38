"""The options, the model and the data of loop.py."""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH_SIZE = 4
TOKENS = 4
FEATURES = 6
WIDTH = 16
CLASSES = 4
IGNORED = -100


def parse_options(defects):
    parser = argparse.ArgumentParser(description="A loop that follows the `safe` policy, unless it is given a defect.")
    add = parser.add_argument
    add("--defect", choices=defects)
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    add("--accumulation", type=int, default=4)
    add("--normalise", choices=["units", "fixed"], default="units")
    add("--epochs", type=int, default=5)
    add("--epoch-batches", type=int, default=10, help="on each rank")
    add("--schedule", choices=["constant", "warmup", "cosine"], default="constant")
    add("--ema", type=float, help="the decay")
    add("--patience", type=int, default=2)
    add("--oom", choices=["split", "drop_window"], default="split")
    add("--initial-scale", type=float, default=16, help="low, so that a short run can back off to the minimum")
    add("--growth", type=float, default=2)
    add("--growth-interval", type=int, default=2000)
    add("--batch-norm", action="store_true")
    add("--dropout", type=float, default=0)
    add("--unequal-tokens", action="store_true")
    add("--unlabelled-from", type=int, help="the batch from which on every label is ignored")
    add("--checkpoint-every", type=int, help="in windows")
    add("--resume", action="store_true")
    return parser.parse_args()


class Tagger(nn.Module):
    """Labels each token. As in a spiking network, its neurons keep their state until they are reset."""

    def __init__(self, batch_norm, dropout):
        super().__init__()
        self.input = nn.Linear(FEATURES, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.reset()

    def reset(self):
        self.membrane = 0

    def forward(self, inputs):
        states = []
        for current in self.input(inputs).unbind(1):
            self.membrane = torch.tanh(self.membrane / 2 + current)
            states.append(self.membrane)
        hidden = self.norm(torch.stack(states, dim=2))
        return self.head(self.dropout(hidden.transpose(1, 2))).transpose(1, 2)


def make_dataset(samples, unequal_tokens):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(samples, TOKENS, FEATURES, generator=generator)
    labels = inputs[..., :CLASSES].argmax(-1)
    if unequal_tokens:
        lengths = torch.randint(1, TOKENS + 1, (samples, 1), generator=generator)
        labels[torch.arange(TOKENS) >= lengths] = IGNORED
    return TensorDataset(inputs, labels)
