"""The single pass of harness/native/sketch/ must give what PyTorch's operations give."""

import importlib
import itertools
import math

import pytest
import torch


@pytest.fixture
def both_ways(root, build, monkeypatch):
    """Calls a function of the module `summaries` with the library, and without."""
    monkeypatch.syspath_prepend(root / "harness/python")
    monkeypatch.setenv("MISSTEP_FOLD_LIBRARY", str(build / "lib/misstep/libmisstep-fold.so"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    library = importlib.reload(importlib.import_module("misstep.probe.native"))
    summaries = importlib.import_module("misstep.probe.summaries")

    def call(function):
        assert library.takes(torch.ones(1))
        native = function(summaries)
        with monkeypatch.context() as patch:
            patch.setattr(library, "_library", None)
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


def test_a_kept_reader_follows_tensors_that_change_move_or_are_replaced(both_ways):
    def digests(summaries):
        reader, tensors, found = summaries.SmallReader(), [torch.ones(3, 3), torch.ones(5)], []
        for change in (
            lambda: None,
            lambda: tensors[0][0, 1].add_(1),
            lambda: tensors[0].t_(),
            lambda: tensors[0].t_(),
            lambda: tensors[1].resize_(2),
            lambda: tensors[1].set_(torch.full((2,), 7.0)),
            lambda: tensors.reverse(),
            lambda: tensors.append(torch.ones(1)),
        ):
            change()
            found.append(summaries.digest(enumerate(tensors), (), reader))
        return found

    native, plain = both_ways(digests)
    assert native == plain and len(set(native)) == 7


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_the_digest_notices_elements_that_swap_places(both_ways, dtype):
    size = (1 << 20) + 777  # More than PyTorch's path takes at once.
    digests = []
    for other in (0, 1, 2, 255, 256, 257, 512, 1 << 14, 1 << 20, size - 1):
        # They differ in the sign alone, the bit that a sum modulo a power of two loses first.
        tensor = torch.ones(size, dtype=dtype)
        tensor[other] = -1
        native, plain = both_ways(lambda s, tensor=tensor: (s.digest([(0, tensor)]), s.measure(tensor).words))
        assert native == plain
        digests.append(native)
    assert len(set(digests)) == len(digests)


def test_the_digest_notices_rows_that_swap_places(both_ways):
    matrices = [torch.eye(256), torch.eye(256).flip(0), torch.eye(256)[[1, 0, *range(2, 256)]]]
    native, plain = both_ways(lambda summaries: [summaries.digest([(0, matrix)]) for matrix in matrices])
    assert native == plain
    assert len(set(native)) == len(matrices)


def test_the_digest_does_not_depend_on_alignment(both_ways):
    view = torch.arange(1025, dtype=torch.int16)[1:]
    native, plain = both_ways(lambda summaries: [summaries.digest([(0, each)]) for each in (view, view.clone())])
    assert len({*native, *plain}) == 1


def test_zeros_add_nothing_to_the_digest_and_a_step_count_does(both_ways):
    zeros = list(enumerate([torch.zeros(70001), torch.zeros(3, dtype=torch.bfloat16), torch.tensor(0)]))
    assert both_ways(lambda summaries: summaries.digest(zeros, [(3, 0)])) == (0, 0)
    counted, _ = both_ways(lambda summaries: {summaries.digest(zeros, [(3, step)]) for step in range(100)})
    assert len(counted) == 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("cuts", [(0, 1, 7), (0, 33, 70, 500), (0, 5, 40_001, 40_002, 100_003)])
def test_the_summaries_of_a_tensors_pieces_add_up_to_its_own(both_ways, dtype, cuts):
    whole = torch.randn(cuts[-1], generator=torch.Generator().manual_seed(0)).to(dtype)
    pieces = [(start, whole[start:end].clone()) for start, end in itertools.pairwise(cuts)]

    def compare(summaries):
        words = sum(summaries.measure_piece(piece, start).words for start, piece in pieces) % 2**64
        sketcher = summaries.Sketcher([whole])
        by_pieces, at_once = sketcher.begin(), sketcher.begin()
        for start, piece in pieces:
            by_pieces.add(0, piece, start)
        at_once.add(0, whole)
        assert by_pieces.summary()["sketch"] == pytest.approx(at_once.summary()["sketch"], rel=1e-4, abs=1e-3)
        return words == summaries.measure(whole).words

    assert both_ways(compare) == (True, True)
