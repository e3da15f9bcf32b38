"""Truncated backpropagation through time: one loss call for each time step, and a state carried between batches."""

import sys

import torch
import torch.nn as nn

torch.manual_seed(1111)
BPTT, BATCH, VOCAB = 5, 4, 20
text = torch.randint(VOCAB, (BPTT * 15 + 1, BATCH))

embed, cell, decoder = nn.Embedding(VOCAB, 8), nn.GRUCell(8, 16), nn.Linear(16, VOCAB)
params = [*embed.parameters(), *cell.parameters(), *decoder.parameters()]
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.RMSprop(params, lr=2e-3)

for epoch in range(2):
    hidden = torch.zeros(BATCH, 16)
    for start in range(0, len(text) - 1, BPTT):
        loss = 0
        for t in range(start, start + BPTT):
            hidden = cell(embed(text[t]), hidden)
            loss += criterion(decoder(hidden), text[t + 1])
        loss /= BPTT
        optimizer.zero_grad()
        loss.backward()
        hidden = hidden.detach()
        norm = nn.utils.clip_grad_norm_(params, 0.25)
        if not (loss.isfinite() and norm.isfinite()):
            sys.exit(f"diverged in epoch {epoch} at position {start}")
        optimizer.step()
    print(f"| epoch {epoch} | ppl {loss.exp().item():.2f}")
