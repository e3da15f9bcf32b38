"""A trainer class whose windows follow a global counter across epochs. One bad loss drops its whole window."""

import torch


class Trainer:
    def __init__(self, model, loader, accumulate=4, patience=3):
        self.model, self.loader, self.accumulate, self.patience = model, loader, accumulate, patience
        self.optimizer = torch.optim.NAdam(model.parameters())
        self.global_step = 0
        self.window_ok = True
        self.bad_windows = 0

    def training_step(self, x, y):
        loss = torch.nn.functional.smooth_l1_loss(self.model(x), y)
        self.window_ok &= bool(loss.isfinite())
        if self.window_ok:
            torch.autograd.backward(loss / self.accumulate)

    def close_window(self):
        if self.window_ok and all(p.grad.isfinite().all() for p in self.model.parameters()):
            self.optimizer.step()
            self.bad_windows = 0
        else:
            self.bad_windows += 1
        self.optimizer.zero_grad()
        self.window_ok = True

    def fit(self, epochs):
        for _ in range(epochs):
            for x, y in self.loader:
                self.training_step(x, y)
                self.global_step += 1
                if self.global_step % self.accumulate == 0:
                    self.close_window()
                if self.bad_windows >= self.patience:
                    print("giving up")
                    return


if __name__ == "__main__":
    torch.manual_seed(11)
    dataset = torch.utils.data.TensorDataset(torch.randn(60, 7), torch.randn(60, 2))
    net = torch.nn.Sequential(torch.nn.Linear(7, 12), torch.nn.SiLU(), torch.nn.Linear(12, 2))
    Trainer(net, torch.utils.data.DataLoader(dataset, batch_size=6)).fit(epochs=4)
