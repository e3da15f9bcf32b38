"""A command-line tool: argparse, imports inside `main`, a log file, and checkpoints that it replaces and prunes."""

import argparse
import sys
import tempfile
from pathlib import Path


def parse_args():
    p = argparse.ArgumentParser(description="Train a small classifier")
    p.add_argument("--epochs", type=int, default=3)
    p.add_argument("--batch-size", type=int, default=8)
    p.add_argument("--optimizer", default="Adagrad")
    p.add_argument("--seed", type=int, default=1)
    p.add_argument("--out", type=Path, help="default: a temporary folder")
    return p.parse_args()


def main(args, out):
    import json

    import torch
    from torch.nn import Linear, LogSoftmax, NLLLoss, ReLU, Sequential
    from torch.nn.utils import clip_grad_norm_
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(args.seed)
    loader = DataLoader(TensorDataset(torch.randn(92, 8), torch.randint(4, (92,))), args.batch_size, shuffle=True)
    model = Sequential(Linear(8, 16), ReLU(), Linear(16, 4), LogSoftmax(dim=1))
    optimizer = getattr(torch.optim, args.optimizer)(model.parameters(), lr=0.05)
    out.mkdir(parents=True, exist_ok=True)

    for epoch in range(args.epochs):
        for data, target in loader:
            optimizer.zero_grad()
            loss = NLLLoss()(model(data), target)
            if not torch.isfinite(loss):
                print(f"Loss is {loss.item()}, stopping training", file=sys.stderr)
                return 1
            loss.backward()
            if torch.isfinite(clip_grad_norm_(model.parameters(), 1.0)):
                optimizer.step()
        with (out / "log.txt").open("a") as log:
            log.write(json.dumps({"epoch": epoch, "loss": loss.item()}) + "\n")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out / "next.tmp")
        (out / "next.tmp").replace(out / f"epoch{epoch}.pt")
        (out / f"epoch{epoch - 2}.pt").unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    arguments = parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(arguments, arguments.out or Path(scratch)))
