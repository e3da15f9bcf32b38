"""The mlp and lm workloads as a PyTorch user would write them.

It prints how long each window took, and then waits for a line on standard input.

usage: python python_loop.py SCENARIO_JSON
"""

import json
import sys
import time

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections, self.mixer = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, stream, hidden_keys):
        samples, length, width = stream.shape
        parts = self.projections(self.attention_norm(stream)).view(samples, length, 3, 4, width // 4)
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        scores = ((queries * (width // 4) ** -0.5) @ keys.transpose(2, 3)).float().masked_fill(hidden_keys, -1e9)
        stream = stream + self.mixer((scores.softmax(3) @ values).transpose(1, 2).flatten(2))
        return stream + self.contract(nn.functional.gelu(self.expand(self.feed_norm(stream))))


class LanguageModel(nn.Module):
    def __init__(self, width, depth, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(64, width), nn.Parameter(torch.randn(length, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 64)
        self.register_buffer("causal", torch.ones(length, length, dtype=torch.bool).tril())

    def forward(self, tokens):
        hidden_keys = ~((tokens >= 0)[:, None, None] & self.causal)
        stream = self.tokens(tokens) + self.positions
        for block in self.blocks:
            stream = block(stream, hidden_keys)
        return self.head(self.norm(stream)).flatten(0, 1)


def main(scenario):
    workload = {"model": "mlp", "samples": 96, "batch_size": 4, "width": 32, "depth": 2} | scenario.get("workload", {})
    trainer = {"accumulation": 1, "precision": "fp32"} | scenario.get("trainer", {})
    device, width, samples = scenario.get("device", "cpu"), workload["width"], workload["samples"]
    torch.set_num_threads(scenario.get("threads", 1))
    torch.manual_seed(0)
    if workload["model"] == "lm":
        model = LanguageModel(width, workload["depth"], workload["length"])
        inputs = torch.randint(64, (samples, workload["length"]))
        labels = (5 * inputs + 1) % 64
    else:
        hidden = [m for i in range(workload["depth"]) for m in (nn.Linear(width if i else 16, width), nn.ReLU())]
        model, inputs, labels = (
            nn.Sequential(*hidden, nn.Linear(width, 4)),
            torch.randn(samples, 16),
            torch.arange(samples) % 4,
        )

    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    start = time.perf_counter()
    for batch, (x, y) in enumerate(
        zip(inputs.split(workload["batch_size"]), labels.split(workload["batch_size"]), strict=True)
    ):
        with torch.autocast(device, torch.float16, enabled=trainer["precision"] == "fp16"):
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device).flatten())
        scaler.scale(loss / trainer["accumulation"]).backward()
        if (batch + 1) % trainer["accumulation"] == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            loss.item()
            print(time.perf_counter() - start, flush=True)
            sys.stdin.readline()
            start = time.perf_counter()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
