"""Parameters that differ between ranks on purpose, in layouts that are written by hand."""

import pytest

EXPERTS = """
    import torch.distributed as dist
    from torch.distributed.nn.functional import all_to_all_single
    dist.init_process_group("gloo")
    torch.manual_seed(1 + dist.get_rank())
    expert = nn.Linear(16, 16)
    optimizer.add_param_group({{"params": expert.parameters()}})
    route = lambda tokens: all_to_all_single(torch.empty_like(tokens), tokens)
    for _ in range(6):
        x, y = draw()
        nn.functional.cross_entropy(model[2](route(expert(route(model[:2](x))))), y).backward()
        for p in {reduced}.parameters():
            dist.all_reduce(p.grad, dist.ReduceOp.SUM), p.grad.div_(2)
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.parametrize(("reduced", "code"), [("model", 0), ("model[0]", 1)])
def test_experts_may_differ_and_the_shared_layers_may_not(misstep, python, script, reduced, code):
    done = misstep("test", "--ranks", 2, "--case", "clean", "--", python, script(EXPERTS.format(reduced=reduced)))
    assert (done.code, done.only["properties"]["ranks-agree"]) == (code, ("held", "violated")[code]), done.out


SPLIT_BY_HAND = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(context, part):
            dist.all_reduce(whole := part.clone())
            return whole
        @staticmethod
        def backward(context, gradient):
            return gradient
    with torch.random.fork_rng():
        torch.manual_seed(1 + dist.get_rank())
        part = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 8, bias=False))
    optimizer.add_param_group({"params": part.parameters()})
    for _ in range(6):
        x, y = draw()
        nn.functional.cross_entropy(model(Gather.apply(part(x))), y).backward()
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.full
def test_a_layer_that_is_split_by_hand_may_differ_and_its_ranks_may_share_data(misstep, python, script, found):
    done = misstep("test", "--ranks", 2, "--case", "clean", "--", python, script(SPLIT_BY_HAND))
    assert (done.code, found(done), done.only["properties"]["ranks-agree"]) == (0, set(), "held"), done.out
