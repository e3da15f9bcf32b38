"""train.py, but a batch that uses up patience is not applied, and a non-finite gradient counts as well."""

import logging

import torch
from torch.utils.data import DataLoader, TensorDataset

logger = logging.getLogger(__name__)


class Brain:
    def __init__(self, model, max_grad_norm=5.0, nonfinite_patience=3):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        self.max_grad_norm = max_grad_norm
        self.nonfinite_patience = nonfinite_patience
        self.nonfinite_count = 0

    def compute_objectives(self, batch):
        features, keywords = batch
        return torch.nn.functional.nll_loss(self.model(features).mean(1).log_softmax(-1), keywords)

    def check_isfinite(self, value, what):
        if torch.isfinite(value):
            return True
        self.nonfinite_count += 1
        if self.nonfinite_count > self.nonfinite_patience:
            raise ValueError(f"The {what} is not finite and patience is exhausted.")
        logger.warning("The %s is %s. Patience is not yet exhausted.", what, value.item())
        return False

    def fit_batch(self, batch):
        loss = self.compute_objectives(batch)
        if self.check_isfinite(loss, "loss"):
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
            if self.check_isfinite(norm, "gradient"):
                self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return loss.detach().cpu()

    def fit(self, epochs, train_set):
        for epoch in range(1, epochs + 1):
            self.nonfinite_count = 0
            losses = torch.stack([self.fit_batch(batch) for batch in train_set])
            logger.info("epoch %d: train loss %.3f", epoch, losses.nanmean())


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    torch.manual_seed(1986)
    filterbanks = TensorDataset(torch.randn(96, 10, 20), torch.randint(6, (96,)))
    model = torch.nn.Sequential(torch.nn.Linear(20, 32), torch.nn.LeakyReLU(), torch.nn.Linear(32, 6))
    Brain(model).fit(3, DataLoader(filterbanks, batch_size=8, shuffle=True))
