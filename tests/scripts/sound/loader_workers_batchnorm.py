"""A convolutional net with BatchNorm, fed by DataLoader workers. A skipped batch puts the running statistics back."""

import torch
import torch.nn as nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __len__(self):
        return 72

    def __getitem__(self, index):
        image = torch.randn(1, 6, 6, generator=torch.Generator().manual_seed(index))
        return (image.flip(-1) if torch.rand(()) < 0.5 else image), index % 4


def train_one_epoch(net, trainloader, criterion, optimizer):
    applied = 0
    for images, targets in trainloader:
        statistics = [buffer.clone() for buffer in net.buffers()]
        optimizer.zero_grad()
        loss = criterion(net(images), targets)
        loss.backward()
        if nn.utils.clip_grad_norm_(net.parameters(), 5.0).isfinite():
            optimizer.step()
            applied += 1
        else:
            for buffer, saved in zip(net.buffers(), statistics):
                buffer.copy_(saved)
    return applied


if __name__ == "__main__":
    torch.manual_seed(0)
    trainloader = DataLoader(Pictures(), batch_size=6, shuffle=True, num_workers=2)
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(64, 4))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    for epoch in range(3):
        if train_one_epoch(net, trainloader, nn.CrossEntropyLoss(), optimizer) == 0:
            raise RuntimeError(f"no usable batch in epoch {epoch}")
        scheduler.step()
    print("Finished Training")
