import sys

import torch
from cases import BATCH, Data, Network, loss_of


def main(case, bad_batch):
    torch.manual_seed(0)
    net = Network(case)
    optimizer = torch.optim.AdamW(net.parameters())
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(case, bad_batch), BATCH)):
        logits = net(batch["x"], batch["keep"])
        loss = loss_of(case, logits, batch["labels"], batch["frames"])
        (loss / 2).backward()
        if step % 2 == 1:
            optimizer.step()
            optimizer.zero_grad()


main(sys.argv[1], int(sys.argv[2]))
