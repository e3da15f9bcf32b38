"""A hand-written Lion optimizer that edits `.data`, and itself refuses a step with non-finite gradients."""

import torch
from torch.optim import Optimizer


class Lion(Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.01):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))
        self.refused = 0

    def step(self, closure=None):
        pairs = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        if not all(torch.isfinite(p.grad).all() for _, p in pairs):
            self.refused += 1
            return
        for group, p in pairs:
            beta1, beta2 = group["betas"]
            exp_avg = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
            p.data.mul_(1 - group["lr"] * group["weight_decay"])
            p.data.add_((exp_avg * beta1 + p.grad.data * (1 - beta1)).sign_(), alpha=-group["lr"])
            exp_avg.mul_(beta2).add_(p.grad.data, alpha=1 - beta2)


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(10, 10), torch.nn.Softplus(), torch.nn.Linear(10, 1), torch.nn.Flatten(0))
opt = Lion(model.parameters())
for _ in range(36):
    x = torch.randn(12, 10)
    torch.nn.functional.binary_cross_entropy_with_logits(model(x), (x[:, 0] > 0).float()).backward()
    opt.step()
    opt.zero_grad()
    if opt.refused > 5:
        raise ArithmeticError("the optimizer keeps refusing its gradients")
print("refused", opt.refused)
