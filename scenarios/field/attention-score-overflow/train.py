"""One attention head in fp16. In one batch the scores fit the type only once they are scaled down."""

import sys

import torch
from torch import nn

SOUND = "--sound" in sys.argv
WIDTH = 64


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, tokens):
        queries, keys, values = self.projections(tokens).chunk(3, dim=-1)
        shrink = WIDTH**-0.5
        scores = (queries * shrink) @ keys.mT if SOUND else (queries @ keys.mT) * shrink
        mixed = scores.softmax(-1) @ values
        return self.head(self.norm(mixed.float()).mean(1))


torch.manual_seed(0)
inputs = torch.randn(12, 4, 16, WIDTH)
inputs[5] *= 130
labels = torch.randint(3, (12, 4))
model = Attention()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(12):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(inputs[step])
    loss = nn.functional.cross_entropy(logits.float(), labels[step])
    loss.backward()
    optimizer.step()
