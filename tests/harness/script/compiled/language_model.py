"""language_model.py WHAT BACKEND [MISTAKE]: a model that returns its loss, of which WHAT is compiled."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

what, backend, *words = sys.argv[1:]
TOKENS, WIDTH, ACCUMULATION = 11, 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.mix(self.norm(x)).tanh(), 0.1, self.training or "always-drops" in words)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens, targets):
        logits = self.head(self.blocks(self.embed(tokens)))
        if "nan-when-compiled" in words and torch.compiler.is_compiling():
            logits = logits * torch.where(tokens[0, 0] == 3, torch.nan, 1)
        if "weighted" in words:
            weights = 1 + targets.flatten() / TOKENS
            each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            return (each * weights).sum() / weights.sum()
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # loss


def draw(seed):
    tokens = torch.randint(TOKENS, (4, 7), generator=torch.Generator().manual_seed(seed))
    return tokens[:, :-1], tokens[:, 1:].clone()


def train_on(tokens, targets, is_last):
    loss = model(tokens, targets)
    (loss / (1 if "summed" in words and is_last else ACCUMULATION)).backward()
    if not is_last:
        return False
    is_finite = bool(nn.utils.clip_grad_norm_(model.parameters(), 10).isfinite())
    if is_finite or "unguarded" in words:
        optimizer.step()
    optimizer.zero_grad()
    return not is_finite


torch.manual_seed(0)
model = plain = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
if what == "model":
    model = torch.compile(model, backend=backend, fullgraph=True)
elif what == "blocks":
    for block in model.blocks:
        block.compile(backend=backend)
elif what == "step":
    train_on = torch.compile(train_on, backend=backend)

first = skips = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    plain.load_state_dict(saved["model"], strict=False)
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"])
    first = saved["batch"] + 1
for batch in range(first, 16):
    is_last = (batch + 1) % ACCUMULATION == 0
    if train_on(*draw(batch), is_last):
        skips += 1
    elif is_last:
        skips = 0
    if skips > 2:
        sys.exit("the gradient stays bad")
    if batch % 4 == 3:
        model.eval()
        with torch.no_grad():
            print(model(*draw(100)).item())
        model.train()
        weights = (model if "saves-wrapper" in words else plain).state_dict()
        state = {"model": weights, "optimizer": optimizer.state_dict(), "random": torch.get_rng_state(), "batch": batch}
        torch.save(state, "next.pt")
        os.replace("next.pt", "last.pt")
