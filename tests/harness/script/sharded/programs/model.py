"""A small language model, and global batches that any number of ranks can share."""

import torch
from torch import nn

# The first is prime, so that its rows shard unevenly.
TOKENS, WIDTH, LENGTH, SAMPLES = 23, 12, 5, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def build():
    torch.manual_seed(7)
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), Block(), Block(), nn.Linear(WIDTH, TOKENS))


def share_of_batch(number, replica, replicas):
    rows = torch.randint(TOKENS, (SAMPLES, LENGTH + 1), generator=torch.Generator().manual_seed(number))
    own = rows[replica::replicas]
    return own[:, :-1].contiguous(), own[:, 1:].contiguous()


def criterion(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
