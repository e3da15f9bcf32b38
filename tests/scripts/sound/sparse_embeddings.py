"""A recommender with sparse embedding gradients under SparseAdam, beside a dense tower under Adam."""

import torch
from torch import nn


class Recommender(nn.Module):
    def __init__(self, users=40, items=60, dim=8):
        super().__init__()
        self.users = nn.Embedding(users, dim, sparse=True)
        self.items = nn.EmbeddingBag(items, dim, sparse=True)
        self.tower = nn.Sequential(nn.Linear(2 * dim, dim), nn.ReLU(), nn.Linear(dim, 1))

    def forward(self, user, basket):
        return self.tower(torch.cat([self.users(user), self.items(basket)], dim=1)).squeeze(1)


def is_finite(grad):
    return bool((grad.coalesce().values() if grad.is_sparse else grad).isfinite().all())


torch.manual_seed(9)
model = Recommender()
sparse_opt = torch.optim.SparseAdam([model.users.weight, model.items.weight], lr=1e-2)
dense_opt = torch.optim.Adam(model.tower.parameters(), lr=1e-3)

for it in range(36):
    user, basket, rating = torch.randint(40, (16,)), torch.randint(60, (16, 3)), 5 * torch.rand(16)
    rmse = (nn.functional.mse_loss(model(user, basket), rating) + 1e-6).sqrt()
    model.zero_grad()
    rmse.backward()
    if all(is_finite(p.grad) for p in model.parameters()):
        sparse_opt.step()
        dense_opt.step()
    if it % 12 == 0:
        print(f"rmse {rmse.item():.3f}")
