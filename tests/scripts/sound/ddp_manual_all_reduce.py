"""Data parallelism with no DDP wrapper: a broadcast, an all-reduce for each gradient, and a vote before backward."""

import torch
import torch.distributed as dist


def everyone(condition):
    votes = torch.tensor([float(condition)])
    dist.all_reduce(votes)
    return votes.item() == dist.get_world_size()


def average_gradients(model):
    for param in model.parameters():
        dist.all_reduce(param.grad.data, op=dist.ReduceOp.SUM)
        param.grad.data /= dist.get_world_size()


def run(rank):
    torch.manual_seed(1234 + rank)
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 2))
    for param in model.parameters():
        dist.broadcast(param.data, src=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

    for data in torch.randn(30, 8, 6):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(data), data[:, :2])
        if not everyone(loss.isfinite()):
            loss = None
            continue
        loss.backward()
        average_gradients(model)
        if everyone(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()):
            optimizer.step()
    dist.barrier()
    print("Rank", rank, "finished")


if __name__ == "__main__":
    dist.init_process_group(backend="gloo", init_method="env://")
    run(dist.get_rank())
    dist.destroy_process_group()
