"""Trains a model of 3.2M parameters, and appends the processor time of each window to a file named for its process.

usage: python timed_script.py lm|mlp ACCUMULATION FOLDER
"""

import os
import sys
import time

import torch
from python_loop import LanguageModel
from torch import nn

name, accumulation, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.set_num_threads(1)
torch.manual_seed(0)
if name == "lm":
    model, x, y = LanguageModel(256, 4, 64), torch.randint(64, (8, 64)), torch.randint(64, (8 * 64,))
else:
    layers = [layer for i in range(4) for layer in (nn.Linear(1024 if i else 16, 1024), nn.ReLU())]
    model, x, y = nn.Sequential(*layers, nn.Linear(1024, 4)), torch.randn(64, 16), torch.randint(4, (64,))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

with open(f"{folder}/{os.getpid()}", "w", buffering=1) as times:
    for _ in range((24 if name == "lm" else 96) // accumulation):
        start = time.process_time()
        for _ in range(accumulation):
            (nn.functional.cross_entropy(model(x), y) / accumulation).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(time.process_time() - start, file=times)
