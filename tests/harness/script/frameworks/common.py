"""What the framework scripts share: their options, a small model, and data of 10 batches to an epoch."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
parser.add_argument("--accumulation", type=int, default=4)
parser.add_argument("--batches", type=int, default=10)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-norm", action="store_true")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--tokens", action="store_true", help="batches with unequal numbers of labels")
parser.add_argument("--skip", action="store_true", help="skip a batch whose loss is not finite")
parser.add_argument("--gain", type=float, help="a factor on the loss, for overflows in fp16")
parser.add_argument("--dropout", action="store_true")
args = parser.parse_args()
torch.manual_seed(0)

BATCH = 4
inputs = 0.5 * torch.randn(args.batches * BATCH, 32, 8)
labels = torch.randint(4, (len(inputs), 32))
if args.tokens:
    labels[torch.arange(32) >= torch.randint(8, 33, (len(inputs), 1))] = -100
data = torch.utils.data.TensorDataset(inputs, labels)


def make_model():
    norm = nn.BatchNorm1d(32) if args.batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(8, 16), norm, nn.Tanh(), *[nn.Dropout()] * args.dropout, nn.Linear(16, 4))


def make_loader():
    sampler = torch.utils.data.DistributedSampler(data) if torch.distributed.is_initialized() else None
    return torch.utils.data.DataLoader(data, batch_size=BATCH, sampler=sampler)


def make_optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3, fused=args.fused)


def make_schedule(optimizer):
    """A linear warm-up over 100 steps."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 100)


def loss_of(logits, target, **options):
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), **options)
    return loss if args.gain is None else loss * args.gain
