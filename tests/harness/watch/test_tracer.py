"""The tracer blames the operation that did harm, and no other."""

import importlib
import linecache
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn


@pytest.fixture
def trace(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "harness/python")
    tracer_type = importlib.import_module("misstep.trace").Tracer

    def run(step, details=False):
        torch.manual_seed(0)
        tracer = tracer_type(details)
        tracer.start()
        try:
            loss = step(torch.randn(4, 6, requires_grad=True))
            if loss is not None:
                loss.backward()
        finally:
            tracer.stop()
        return tracer.first

    return run


def line_of(origin):
    return linecache.getline(*origin.place.line)


CAUSAL = torch.ones(4, 6).tril().bool()
ONE_ROW_HIDDEN = CAUSAL & (torch.arange(4) != 2)[:, None]
STORED_MASK = torch.zeros(4, 6).masked_fill(~CAUSAL, -math.inf)


def through_empty(x):
    out = torch.empty(4, 6)
    out.numpy()[:] = math.nan
    out[torch.tensor([0, 1])] = x[:2]
    out[2:] = x[2:]
    return out.sum()


def ctc(x, frames, **options):
    log_probs = (x[:, None, :] * torch.ones(1, 2, 1)).log_softmax(2)
    return F.ctc_loss(log_probs, torch.tensor([[1, 2, 3], [1, 2, 3]]), [4, frames], [3, 3], **options)


def logged_minimum(x):
    scores = x + STORED_MASK
    scores.min().item()
    return scores.softmax(1).square().sum()


HARMLESS = {
    "masked_fill": lambda x: x.masked_fill(~CAUSAL, -math.inf).softmax(1).square().sum(),
    "masked_fill_": lambda x: (x * 2).masked_fill_(~CAUSAL, -math.inf).softmax(1).square().sum(),
    "stored mask": lambda x: (x + STORED_MASK).softmax(1).square().sum(),
    "mask by logarithm": lambda x: (x + CAUSAL.float().log()).softmax(1).square().sum(),
    "mask by cast": lambda x: (x.half() + (~CAUSAL * -1e9).half()).softmax(1).square().sum(),
    "where": lambda x: torch.where(CAUSAL, x, -math.inf).logsumexp(1).sum(),
    "masked classes": lambda x: F.cross_entropy(x + STORED_MASK, torch.zeros(4).long()),
    "logged minimum": logged_minimum,
    "empty": through_empty,
    "ctc": lambda x: ctc(x, 4),
    "ctc with zero_infinity": lambda x: ctc(x, 2, zero_infinity=True),
    "infinity norm": lambda x: x.norm(math.inf),
    "metric": lambda x: ((x.detach().sum() * 0) / 0, x.sum())[1],
    "sum that overflows only in the check": lambda x: (x.abs() + 30000).half().float().mean(),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_value_is_not_blamed(trace, name):
    assert trace(HARMLESS[name]) is None


def attention(x):
    q = (x * 400).half()
    return (q @ q.T + STORED_MASK[:, :4].half()).softmax(1).float().sum()


HARMFUL = {
    "masked row": (lambda x: x.masked_fill(~ONE_ROW_HIDDEN, -math.inf).softmax(1).sum(), "forward", "aten::_softmax"),
    "row masked by logarithm": (
        lambda x: (x + ONE_ROW_HIDDEN.float().log()).softmax(1).sum(),
        "forward",
        "aten::_softmax",
    ),
    "masked row, hidden from the loss": (
        lambda x: (x + ONE_ROW_HIDDEN.float().log()).softmax(1).nan_to_num().sum(),
        "forward",
        "aten::_softmax",
    ),
    "no labels": (lambda x: F.cross_entropy(x, torch.full((4,), -100)), "forward", "aten::nll_loss_forward"),
    "label under a mask": (
        lambda x: F.cross_entropy(x + STORED_MASK, torch.full((4,), 5)),
        "forward",
        "aten::nll_loss_forward",
    ),
    "entropy over a mask": (
        lambda x: ((x + STORED_MASK).softmax(1) * (x + STORED_MASK).log_softmax(1)).sum(),
        "forward",
        "aten::mul",
    ),
    "short ctc input": (lambda x: ctc(x, 2), "forward", "aten::_ctc_loss"),
    "norm at zero": (lambda x: (x * 0).square().sum(1).sqrt().sum(), "backward", "aten::div in SqrtBackward0"),
    "log in fp16": (lambda x: (1 - (x + 20).half().sigmoid().clamp(max=1 - 1e-4)).log().sum(), "forward", "aten::log"),
    "log in place": (lambda x: (x * 0).log_().mul(2).sum(), "forward", "aten::log_"),
    "before a batch norm": (lambda x: nn.BatchNorm1d(6)(x.relu().log()).sum(), "forward", "aten::log"),
    "attention overflow": (attention, "forward", "aten::mm"),
    "dropped branch": (lambda x: torch.where(x > 0, x.sqrt(), 0).sum(), "forward", "aten::sqrt"),
    "times NaN": (lambda x: x.sum() * math.nan, "forward", "aten::mul"),
    "plus infinity": (lambda x: x.sum() + math.inf, "forward", "aten::add"),
    "minus infinity": (lambda x: x.sum() - torch.tensor(math.inf), "forward", "aten::sub"),
    "after an overflow for the log": (
        lambda x: ((x.square().sum() * 100).exp(), (x * 0).square().sum().sqrt())[1],
        "backward",
        "aten::div in SqrtBackward0",
    ),
    "after a harmless one": (
        lambda x: ((x + CAUSAL.float().log()).softmax(1) * 1000).exp().sum(),
        "forward",
        "aten::exp",
    ),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_the_operation_that_did_harm_is_named(trace, name):
    step, phase, op = HARMFUL[name]
    first = trace(step)
    assert (first.phase, first.op, first.inherited) == (phase, op, False)
    assert first.place.line[0] == __file__


class Distance(nn.Module):
    def forward(self, x):
        return x.square().sum(1).sqrt()


def test_a_backward_operation_has_the_module_and_line_of_its_forward_one(trace):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(6, 6, bias=False), Distance())})
    first = trace(lambda x: model["body"](x * (torch.arange(4) != 2)[:, None]).sum(), details=True)
    assert (first.phase, first.module, first.indices) == ("backward", "body.1", [[2]])
    assert ".sqrt()" in line_of(first)
    assert first.inputs[1]["min"] == 0


def test_a_custom_backward_is_named_by_its_own_line(trace):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return (v > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            e = torch.exp(-4 * ctx.saved_tensors[0])
            return gradient * e / (1 + e) ** 2

    first = trace(lambda x: torch.stack([Spike.apply(x - 5 * t) for t in range(8)]).mean())
    assert first.op == "aten::exp in SpikeBackward"
    assert "torch.exp" in line_of(first)


def test_a_value_from_outside_is_told_from_one_that_was_made(trace):
    data = torch.full((4, 6), math.nan)
    first = trace(lambda x: (x + data).sum())
    assert (first.op, first.inherited) == ("aten::add", True)


def test_an_update_that_divides_by_zero_is_named(trace):
    weight = nn.Parameter(torch.ones(8, dtype=torch.float16))
    weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.Adam([weight])
    first = trace(lambda x: optimizer.step())
    assert (first.phase, first.op) == ("update", "aten::addcdiv_")


def test_an_fp32_update_is_named_as_a_whole_and_tracing_goes_on_after_a_good_one(trace):
    weight = nn.Parameter(torch.ones(8))
    weight.grad = torch.full((8,), 1e30)
    assert trace(lambda x: torch.optim.SGD([weight], 1e-30).step() or x.sum() / 0).op == "aten::div"
    first = trace(lambda x: torch.optim.SGD([weight], 1e30).step())
    assert (first.phase, first.op, first.inherited) == ("update", "SGD.step", False)
