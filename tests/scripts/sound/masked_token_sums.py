"""Masked token losses, summed and divided by the token count of the whole window, which is fetched ahead."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

PAD, GRAD_ACCUM = 0, 4
torch.manual_seed(3)
sentences = [torch.randint(1, 30, (int(n),)) for n in torch.randint(3, 14, (40,))]
loader = torch.utils.data.DataLoader(sentences, batch_size=4, collate_fn=lambda rows: pad_sequence(rows, True, PAD))
lm = torch.nn.Sequential(torch.nn.Embedding(30, 16), torch.nn.GELU(), torch.nn.Linear(16, 30))
opt = torch.optim.AdamW(lm.parameters(), lr=3e-3, betas=(0.9, 0.95))

strikes = 0
for _ in range(4):
    batches = iter(loader)
    while window := list(islice(batches, GRAD_ACCUM)):
        num_tokens = sum(int((ids[:, 1:] != PAD).sum()) for ids in window)
        for ids in window:
            targets = ids[:, 1:]
            nll = F.cross_entropy(lm(ids[:, :-1]).flatten(0, 1), targets.flatten(), reduction="none")
            ((nll * (targets != PAD).flatten()).sum() / num_tokens).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
        if grad_norm.isfinite():
            opt.step()
            strikes = 0
        elif (strikes := strikes + 1) == 3:
            raise FloatingPointError("three bad windows in a row")
        opt.zero_grad()
print(f"last gradient norm {grad_norm:.3f}")
