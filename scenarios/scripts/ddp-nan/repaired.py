"""train.py, but the loss is a mean over all ranks' labels, and the ranks skip a bad gradient together."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB, MASK, IGNORE = 40, 0, -100
GLOBAL_BATCH = 8


class MaskedLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(VOCAB, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.lm_head = nn.Linear(16, VOCAB)

    def forward(self, input_ids):
        return self.lm_head(self.encoder(self.embeddings(input_ids)))


def masked_corpus(size=96, length=10):
    tokens = torch.randint(1, VOCAB, (size, length))
    chosen = torch.rand(size, length) < 0.3
    chosen[49:56:2] = False  # Masking is random, and now and then picks nothing in a document.
    return TensorDataset(tokens.masked_fill(chosen, MASK), tokens.masked_fill(~chosen, IGNORE))


def main():
    cuda = torch.cuda.is_available()
    dist.init_process_group("nccl" if cuda else "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    torch.manual_seed(111)

    corpus = masked_corpus()
    sampler = DistributedSampler(corpus, shuffle=False)
    loader = DataLoader(corpus, batch_size=GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)
    model = DistributedDataParallel(MaskedLM().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    skipped_in_a_row = 0

    for epoch in range(3):
        for input_ids, labels in loader:
            input_ids, labels = input_ids.to(device), labels.to(device)
            logits = model(input_ids)
            token_losses = F.cross_entropy(logits.transpose(1, 2), labels.clamp(min=0), reduction="none")
            counted = (labels != IGNORE).float()
            total = counted.sum()
            dist.all_reduce(total)
            # DDP averages the ranks' gradients, and the total has already divided by them.
            loss = (token_losses * counted).sum() * dist.get_world_size() / total.clamp(min=1)
            loss.backward()
            finite = nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite().float()
            dist.all_reduce(finite, dist.ReduceOp.MIN)
            if finite:
                optimizer.step()
            skipped_in_a_row = 0 if finite else skipped_in_a_row + 1
            if skipped_in_a_row > 3:
                raise FloatingPointError("four gradients in a row were not finite")
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: MLM loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
