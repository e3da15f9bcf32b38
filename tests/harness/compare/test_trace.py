"""`compare --trace` names the line that was changed, and passes over those that were only written in another way."""

import sys
from pathlib import Path

import pytest
from marks import rows

LOOP = Path(__file__).with_name("traced_loop.py")


def line_of(word):
    lines = LOOP.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {word}"))


def trace(misstep, first, second, python=sys.executable, flag="--trace"):
    """Each is its ranks and the script's words."""
    files = []
    for name, (ranks, words) in (("first", first), ("second", second)):
        keys = {"trainer": {"ranks": ranks}} if ranks > 1 else {}
        files.append(misstep.write(f"{name}.json", {"command": [str(python), str(LOOP), *words.split()], **keys}))
    done = misstep("compare", *files, flag)
    return done, done.report["comparisons"][0]["pairs"][0].get("trace")


# The second run's ranks and words, of which the last is the change; then the phase, the operation and the module.
CHANGES = {
    "activation": (1, "rewritten other-activation", "forward", "aten::silu", "3"),
    "backward": (1, "rewritten wrong-backward", "backward", "aten::clamp in LeakyBackward", "3"),
    "later-window": (1, "rewritten late", "forward", "aten::mul", "3"),
    "preparation": (1, "rewritten other-scaling", "forward", "aten::div", None),
    "clip": (1, "other-clip", "update", "clip_grad_norm_", "4.bias"),
    "optimizer": (1, "other-beta", "update", "AdamW.step", "3.up.weight"),
    "weights-of-batches": (1, "accumulates summed", "backward", "backward", "4.bias"),
    "two-ranks": (2, "other-activation", "forward", "aten::silu", "3"),
    "fsdp2": (2, "fsdp2 rewritten wrong-backward", "backward", "aten::clamp in LeakyBackward", "3"),
    "tensor-parallel": (2, "tensor-parallel other-activation", "forward", "aten::silu", "3"),
    "summed-by-hand": (2, "by-hand", "update", "c10d::allreduce_", "4.bias"),
    "bf16": (1, "bf16 rewritten other-activation", "forward", "aten::silu", "3"),
    "bf16-backward": (1, "bf16 accumulates wrong-backward", "backward", "aten::clamp in LeakyBackward", "3"),
}


@pytest.mark.parametrize("name", rows(CHANGES, in_ci=[], any_torch=["activation"]))
def test_the_changed_line_is_named(misstep, python, name):
    ranks, words, *expected = CHANGES[name]
    done, found = trace(misstep, (1, ""), (ranks, words), python)
    assert [found.get(key) for key in ("run", "phase", "op", "module")] == ["second", *expected], done.out
    assert found["source"].endswith(f"traced_loop.py:{line_of(words.split()[-1])}")
    assert done.report["equivalent"] is (None if name == "bf16-backward" else False)
    assert expected[1].split()[0] in done.out


@pytest.mark.full
def test_what_only_the_first_run_does_is_named_too(misstep):
    done, found = trace(misstep, (1, "late"), (1, "rewritten"))
    assert (found["run"], found["op"], "other" in found) == ("first", "aten::mul", False), done.out


@pytest.mark.full
@pytest.mark.parametrize(
    ("word", "op"), [("unlabelled", "aten::nll_loss_forward"), ("centres", "aten::mean"), ("spreads", "aten::std")]
)
def test_one_script_that_goes_wrong_only_on_two_ranks(misstep, word, op):
    done, found = trace(misstep, (1, word), (2, word))
    assert (found["op"], found["source"].rpartition(":")[2]) == (op, str(line_of(word))), done.out
    assert ("not finite in second" in found["reason"]) == (word != "centres")


@pytest.mark.full
def test_other_first_weights_show_as_a_parameter(misstep):
    _, found = trace(misstep, (1, ""), (1, "other-seed"))
    assert (found["op"], found["module"]) == ("parameter", "0")


@pytest.mark.full
@pytest.mark.parametrize(
    "second", [(1, "rewritten accumulates"), (2, "fsdp2 rewritten"), (2, "tensor-parallel"), (1, "bf16")]
)
def test_noise_is_no_parting(misstep, second):
    done, found = trace(misstep, (1, ""), second)
    assert (done.code, done.report["equivalent"], found["found"]) == (0, True, False), done.out
    assert [run["samples_used"] for run in done.report["comparisons"][0]["runs"]] == [48, 48]


@pytest.mark.full
@pytest.mark.parametrize(("words", "code"), [("bf16 rewritten", 0), ("bf16 rewritten other-activation", 1)])
def test_the_allowance_for_bf16_hides_no_other_operation(misstep, words, code):
    done, found = trace(misstep, (1, ""), (1, words), flag="--equivalent")
    assert (done.code, found and found["op"]) == (code, "aten::silu" if code else None), done.out


RELU = """
import sys, torch
torch.manual_seed(0)
first, last = torch.nn.Linear(8, 32), torch.nn.Linear(32, 4).requires_grad_(False)
class Model(torch.nn.Sequential):
    def forward(self, x):
        return last(first(x).clamp(min=0) if sys.argv[1] == "clamp" else first(x).relu())
model = Model(first, last)
optimizer = torch.optim.SGD(first.parameters(), 0.01)
inputs = torch.randn(6, 16, 8)
first.bias.data = -first.weight.data @ inputs[0, 0] - 1e-5  # Rounding decides which units the first sample turns on.
for x, y in zip(inputs, torch.randint(4, (6, 16))):
    with torch.autocast("cpu", enabled=sys.argv[1] == "clamp"):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def compare_relu_with_clamp(misstep, source):
    script = misstep.write("relu.py", source)
    files = [misstep.write(f"{way}.json", {"command": [sys.executable, str(script), way]}) for way in ("relu", "clamp")]
    return misstep("compare", *files, "--equivalent")


@pytest.mark.full
def test_a_switching_relu_that_is_written_in_two_ways_is_not_called_different(misstep):
    done = compare_relu_with_clamp(misstep, RELU)
    assert (done.code, done.report["comparisons"][0]["pairs"][0]["cause"]) == (3, "operation"), done.out


@pytest.mark.full
def test_a_wide_gap_whose_trace_fails_is_not_called_equivalent(misstep):
    loses_log = "import misstep.probe.operations.log\nmisstep.probe.operations.log.json = None\n"
    done = compare_relu_with_clamp(misstep, loses_log + RELU)
    pair = done.report["comparisons"][0]["pairs"][0]
    assert (done.code, pair["cause"]) == (3, "untraced"), done.out
    assert "left no trace" in pair["trace"]["reason"] and "left no trace" in done.out


def test_the_built_in_trainer_says_that_it_has_no_trace(misstep):
    scenario = misstep.write("nan.json", {"faults": [{"kind": "nan_loss", "batch": 5}]})
    done = misstep("compare", scenario, "--presets", "safe,megatron", "--trace")
    found = done.report["comparisons"][0]["pairs"][0]["trace"]
    assert not found["found"] and "two Python scripts" in found["reason"]
