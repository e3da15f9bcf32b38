"""Each bug of the corpus is mended as its finding's `fix` says, and the finding goes."""

import json
import shlex
from pathlib import Path

import pytest
from marks import rows

BUGGY = Path(__file__).parents[2] / "scripts/buggy"
EXPECTED = json.loads((BUGGY / "expected.json").read_text())
RAISE = 'raise FloatingPointError("the gradient is not finite")'
IS_FINITE = "nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()"
LOOP = "for _epoch in"
TEST_THE_GRADIENT = ("test the gradient before every step", ("optimizer.step()", f"if {IS_FINITE}: optimizer.step()"))
STEP_THE_TAIL = ("% 4 == 0", "% 4 == 0 or i + 1 == len(loader)")
GUARD_THE_ROOT = ("guard", (".sum(1).sqrt()", ".sum(1).add(1e-12).sqrt()"))
# Words of the fix, and then the edits that follow them.
REPAIRS = {
    "adam_eps_underflows": ("in fp32", (".half()", "")),
    "batchnorm_poisoned": (
        "copy the buffers",
        ("optimizer.zero_grad()", "optimizer.zero_grad(); kept = [b.clone() for b in model.buffers()]"),
        ("scaler.update()", "scaler.update(); loss.isfinite() or torch._foreach_copy_([*model.buffers()], kept)"),
    ),
    "bf16_tests_only_the_loss": TEST_THE_GRADIENT,
    "clip_before_unscale": (
        "`scaler.unscale_(optimizer)`",
        ("nn.utils.clip", "scaler.unscale_(optimizer); nn.utils.clip"),
    ),
    "clip_turns_inf_into_nan": TEST_THE_GRADIENT,
    "ddp_metric_on_one_rank": ("all", ("if not loss.isfinite():", "if not on_all_ranks(loss.isfinite()):")),
    "ddp_one_rank_out_of_memory": (
        "all",
        ("F.cross_entropy(model(x), y).backward()", "loss = F.cross_entropy(model(x), y)"),
        (
            "    continue",
            "    loss = None\n        if not on_all_ranks(torch.tensor(loss is not None)):\n"
            "            raise MemoryError\n        loss.backward()",
        ),
    ),
    "ddp_one_rank_skips": ("all", ("if not loss.isfinite():", "if not on_all_ranks(loss.isfinite()):")),
    "ddp_ranks_decide_alone": (
        "from a reduced value",
        ("if not finite:", "if False:"),
        ("if finite:", "if all(p.grad.isfinite().all() for p in model.parameters()):"),
    ),
    "ddp_same_data": ("DistributedSampler", ("shuffle=True", "sampler=torch.utils.data.DistributedSampler(dataset)")),
    "ddp_uneven_inputs": ("the same number of batches", ("[:13]", "[:12]")),
    "ddp_wrapper_bypassed": ("reduce the gradient in every window", ("model.module(x)", "model(x)")),
    "dropped_tail": ("also step after an epoch's last batch", STEP_THE_TAIL),
    "graph_kept_by_continue": ("drop the loss", ("    continue", "    del loss; continue")),
    "leaking_tail": ("also step after an epoch's last batch", STEP_THE_TAIL),
    "light_tail": ("the number of batches that it really has", ("y) / 4", "y) / min(4, len(loader) - i // 4 * 4)")),
    "mean_of_means": (
        "divide by the units of the whole window",
        ("y.flatten()) / 4", 'y.flatten(), reduction="sum") / (labels[i // 4 * 16 :][:16] != -100).sum()'),
    ),
    "never_stops": (
        "count the bad windows in a row",
        (LOOP, f"bad = 0\n{LOOP}"),
        ("optimizer.step()", f"optimizer.step(); bad = 0\n        elif (bad := bad + 1) > 3: {RAISE}"),
    ),
    "never_zeroed": (
        "clear the gradient after every step",
        ("optimizer.step()", "optimizer.step(); model.zero_grad()"),
    ),
    "no_guard": TEST_THE_GRADIENT,
    "norm_gradient_at_zero": GUARD_THE_ROOT,
    "one_path_not_scaled": ("`scaler.scale(loss).backward()`", (" loss.backward()", " scaler.scale(loss).backward()")),
    "rng_not_restored": (
        "`torch.get_rng_state()`",
        ('"epoch": epoch', '"epoch": epoch, "rng": torch.get_rng_state()'),
        ("first_epoch = saved", 'torch.set_rng_state(saved["rng"]); first_epoch = saved'),
    ),
    "schedule_advances_on_skip": (
        "only if the scale did not fall",
        ("scaler.update()", "scale = scaler.get_scale(); scaler.update()"),
        ("scheduler.step()", "if scaler.get_scale() >= scale: scheduler.step()"),
    ),
    "schedule_each_batch": ("where the optimizer steps", ("scheduler.step()", "    scheduler.step()")),
    "skip_by_zeroing": ("do not call the optimizer", ('gradients")', 'gradients")\n            continue')),
    "skip_forgets_scaler_update": ("leave the scaler", ("    continue", "    scaler.update(); continue")),
    "skips_its_own_nan": GUARD_THE_ROOT,
    "stale_nan_gradients": ("on the path that skips", ("    continue", "    optimizer.zero_grad(); continue")),
    "state_not_detached": (
        "leave out `retain_graph=True`",
        ("loss.backward(retain_graph=True)", "loss.backward(); model.potential = model.potential.detach()"),
    ),
    "summed_loss": ("divide the loss", ("model(x), y)", "model(x), y) / 4")),
    "unseeded": ("seed PyTorch", ("dataset = ", "torch.manual_seed(0)\ndataset = ")),
    "update_still_scaled": (
        "`scaler.step(optimizer)`",
        ("optimizer.step()", "scaler.step(optimizer); scaler.update()"),
    ),
    "zero_grad_inside_window": (
        "once for each window, after its step",
        ("optimizer.zero_grad()", "pass"),
        ("optimizer.step()", "optimizer.step(); optimizer.zero_grad()"),
    ),
}


def test_every_bug_has_a_repair():
    assert {f"{name}.py" for name in REPAIRS} == set(EXPECTED)


@pytest.mark.parametrize("name", rows(REPAIRS, in_ci=["no_guard"]))
def test_the_finding_goes(misstep, python, name):
    (words, *edits), text = REPAIRS[name], (BUGGY / f"{name}.py").read_text()
    options = ["--ranks", 2] * name.startswith("ddp_") + ["--resume", ""] * (name == "rng_not_restored")
    before = misstep("test", *options, "--", python, misstep.write("train.py", text))
    first = before.report["findings"][0]
    assert words in first["fix"], before.out
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    misstep.write("train.py", text)
    after = misstep(*shlex.split(first["replay"])[1:])
    assert after.code == 0 and first["cause"] not in [each["cause"] for each in after.report["findings"]], after.out
