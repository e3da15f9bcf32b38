"""The loss is a custom autograd Function with its own backward, and so is a straight-through activation."""

import torch


class Huber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, prediction, target):
        error = prediction - target
        ctx.save_for_backward(error)
        return torch.where(error.abs() < 1, 0.5 * error**2, error.abs() - 0.5).mean()

    @staticmethod
    def backward(ctx, grad_output):
        (error,) = ctx.saved_tensors
        return grad_output * error.clamp(-1, 1) / error.numel(), None


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (8 * x).round() / 8

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output


torch.manual_seed(0)
first, second = torch.nn.Linear(5, 16), torch.nn.Linear(16, 1)
net = torch.nn.ModuleList([first, second])
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, nesterov=True)

for t in range(36):
    x = torch.randn(16, 5)
    loss = Huber.apply(second(RoundThrough.apply(first(x).tanh())), x.sum(1, keepdim=True))
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    if torch.nn.utils.clip_grad_norm_(net.parameters(), 2.0).isfinite():
        optimizer.step()
    if t % 12 == 11:
        print(t, loss.item())
