"""A data set with a transform module, a dropped tail, and per-sample gradients from torch.func for the log."""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.y = torch.randn(40, 8), torch.randint(4, (40,))
        self.transform = nn.Sequential(nn.Dropout(0.1), nn.LayerNorm(8).requires_grad_(False))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.transform(self.x[index]), "y": self.y[index]}


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    criterion = nn.CrossEntropyLoss()
    loader = torch.utils.data.DataLoader(Noisy(), batch_size=4)

    def sample_loss(weights, x, y):
        return criterion(functional_call(model, weights, x[None]), y[None])

    for _ in range(3):
        optimizer.zero_grad()
        for i, batch in enumerate(loader):
            (criterion(model(batch["x"]), batch["y"]) / 4).backward()
            if i % 4 == 3:
                if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                    optimizer.step()
                optimizer.zero_grad()
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients = vmap(grad(sample_loss), in_dims=(None, 0, 0))(weights, batch["x"], batch["y"])
        print("gradient spread", gradients["0.weight"].std(0).mean().item())


main()
