"""The single pass of harness/native/sketch/ must give what PyTorch's operations give."""

import importlib
import math

import pytest
import torch


@pytest.fixture
def both_ways(root, build, monkeypatch):
    """Calls a function of the module `summaries` with the library, and without."""
    monkeypatch.syspath_prepend(root / "harness/python")
    monkeypatch.setenv("MISSTEP_FOLD_LIBRARY", str(build / "lib/misstep/libmisstep-fold.so"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    fold = importlib.reload(importlib.import_module("misstep.probe.fold"))
    summaries = importlib.import_module("misstep.probe.summaries")

    def call(function):
        assert fold.takes(torch.ones(1))
        native = function(summaries)
        with monkeypatch.context() as patch:
            patch.setattr(fold, "_fold", None)
            return native, function(summaries)

    return call


def tensors(scale=1.0):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(size, generator=generator) * scale for size in (0, 1, 255, 32768, 32769, 70001, 70002)]
    return [*drawn, drawn[-1][1:-1], drawn[-1][::2], drawn[-1].view(2, -1).T, drawn[3].bfloat16()]


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e25])
def test_sketches_agree(both_ways, scale):
    given = tensors(scale)
    native, plain = both_ways(lambda summaries: summaries.Sketcher(given).of(given))
    norm = math.sqrt(sum(float(tensor.double().square().sum()) for tensor in given))
    assert native["norm"] == pytest.approx(norm, rel=1e-6, abs=0)
    assert math.dist(native["sketch"], plain["sketch"]) < 2e-6 * norm


def test_digests_are_the_same(both_ways):
    given = list(enumerate([*tensors(), torch.arange(6), torch.ones(3, dtype=torch.bool)]))
    native, plain = both_ways(lambda summaries: summaries.without_sketch(given))
    assert native == plain | {"norm": pytest.approx(plain["norm"], rel=1e-5)}


@pytest.mark.parametrize("place", [0, 16384, 70001])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_one_bad_element_is_counted_anywhere(both_ways, place, bad):
    tensor = torch.ones(70002)
    tensor[place] = bad
    assert [each["nonfinite"] for each in both_ways(lambda s: s.Sketcher([tensor]).of([tensor]))] == [1, 1]
    assert [each["nonfinite"] for each in both_ways(lambda s: s.without_sketch([(0, tensor)]))] == [1, 1]
