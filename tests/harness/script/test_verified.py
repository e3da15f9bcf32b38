"""A pass rests on measurements: what no policy explains is found, and no clock or load changes a verdict."""

import json

import pytest
from executable import labels_of

# Its first argument is run before the loop, and so replaces any of the parts above it.
LOOP = """
    import time
    def weight(i): return 1 / 4
    def cost(x, y): return nn.functional.cross_entropy(model(x), y)
    def on_bad_loss(): raise FloatingPointError("loss")
    def after_step(): pass
    pause = 0
    exec(sys.argv[1])
    for i in range(32):
        time.sleep(pause)
        loss = cost(*draw())
        if loss.isfinite():
            (loss * weight(i)).backward()
        else:
            on_bad_loss()
        del loss
        if i % 4 == 3:
            if not finite():
                raise FloatingPointError("gradient")
            optimizer.step()
            after_step()
            optimizer.zero_grad()
"""
MASKED_SUM = """
masks = [(torch.arange(4) < n).float() for n in [3, 2, 2, 1, 4, 1, 2, 2, 1, 1, 4, 4, 3, 3, 4, 1] * 2]
cost = lambda x, y, mask=iter(masks): (nn.functional.cross_entropy(model(x), y, reduction='none') * next(mask)).sum()
weight = lambda i: 1 / sum(mask.sum().item() for mask in masks[i // 4 * 4:][:4])
"""
SCALED = """
    made = lambda: torch.amp.GradScaler("cpu", init_scale=256, growth_interval=3)
    scaler = made()
    for epoch in range(3):
        scaler = made() if "anew" in sys.argv else scaler
        for _ in range(8):
            x, y = draw()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite="raises" in sys.argv)
            scaler.step(optimizer)
            scaler.update(256.0 if "stuck" in sys.argv else None)
            optimizer.zero_grad()
"""
RESUMING = """
    import os
    model.insert(1, nn.BatchNorm1d(16, affine=False))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = [draw() for _ in range(20)]
    first = 0
    if "resume" in sys.argv:
        kept = torch.load("last.pt")
        weights = {key: value for key, value in kept["model"].items() if "buffer" not in sys.argv or key[0] != "1"}
        model.load_state_dict(weights, strict=False)
        if "optimizer" not in sys.argv:
            optimizer.load_state_dict(kept["optimizer"])
        optimizer.param_groups[0]["lr"] = 1e-3 if "schedule" in sys.argv else kept["lr"]
        first = kept["next"]
    for i in range(first, 20):
        x, y = data[i - first if "position" in sys.argv else i]
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if i % 4 == 3:
            lr = optimizer.param_groups[0]["lr"]
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "lr": lr, "next": i + 1}, "a")
            os.replace("a", "last.pt")
"""
EXACT = "accumulation-exact"
WIPES = "on_bad_loss = optimizer.zero_grad"


def causes_in(done):
    return {(finding["property"], finding["cause"]) for finding in done.report["findings"]}


@pytest.mark.parametrize(
    ("change", "case", "causes"),
    [
        ("", "clean", set()),
        (MASKED_SUM, "clean", set()),
        ("weight = lambda i: 1 if i % 4 == 3 else 1 / 4", "clean", {(EXACT, "unexplained")}),
        ("weight = lambda i: 500 / 4", "clean", {(EXACT, "unexplained")}),
        ("weight = lambda i: 1 / 12", "clean", {(EXACT, "unexplained")}),
        ("optimizer.param_groups[0]['lr'] = 0", "clean", {("batch-used-once", "never-moves")}),
        ("weight = lambda i: float(torch.randn(()))", "clean", set()),
        ("after_step = optimizer.step", "clean", {("batch-used-once", "used-twice")}),
        ("after_step = torch.optim.SGD(model.parameters()).step", "clean", set()),
        ("on_bad_loss = lambda: None", "nan_loss@6", set()),
        (WIPES, "nan_loss@6", {("batch-used-once", "wiped-window")}),
    ],
    ids=[
        "sound",
        "masked-sum",
        "heavy-last",
        "scaled-by-hand",
        "a-third",
        "never-moves",
        "advantage",
        "steps-twice",
        "two-optimizers",
        "drops",
        "wipes",
    ],
)
def test_weights_are_explained_or_found(misstep, python, script, change, case, causes):
    done = misstep("test", "--case", case, "--", python, script(LOOP), change)
    assert causes_in(done) == causes, done.out


@pytest.mark.parametrize(
    ("mistake", "causes"),
    [
        ("none", set()),
        ("anew", {("scale-follows-policy", "scaler-replaced")}),
        ("stuck", {("scale-follows-policy", "never-backs-off")}),
        ("raises", {("recovers", "overflow-stops")}),
    ],
)
def test_a_scaler_must_outlive_an_overflow(misstep, python, script, mistake, causes):
    done = misstep("test", "--filter", "clean", "--filter", "grad_overflow*", "--", python, script(SCALED), mistake)
    assert causes_in(done) == causes, done.out


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("nothing", None),
        ("optimizer", "optimizer"),
        ("schedule", "rate"),
        ("buffer", "buffer"),
        ("position", "position"),
    ],
)
def test_a_resume_names_what_was_lost(misstep, python, script, lost, named):
    done = misstep("test", "--case", "restart@10", "--resume", "resume", "--", python, script(RESUMING), lost)
    messages = [finding["message"] for finding in done.report["findings"] if finding["property"] == "resume-identical"]
    assert done.code == len(messages) == (named is not None), done.out
    assert all(named in message for message in messages), done.out


@pytest.mark.full
def test_neither_jobs_nor_sleep_change_a_verdict(misstep, python, script):
    def verdicts(jobs, pause):
        done = misstep("test", "--jobs", jobs, "--", python, script(LOOP), f"{WIPES}; pause = {pause}")
        keys = ("status", "outcome", "properties", "findings", "batches_run")
        assert causes_in(done) >= {("batch-used-once", "wiped-window")}, done.out
        return {name: [entry[key] for key in keys] for name, entry in done.scenarios.items()}

    assert verdicts(1, 0) == verdicts(4, 0) == verdicts(4, 0.05)


def test_check_agrees_with_test_on_every_kept_history(misstep, python, script):
    command = (python, script(RESUMING), "optimizer")
    done = misstep("test", "--history", "kept", "--resume", "resume", "--", *command)
    assert {name for name, _ in causes_in(done)} >= {"resume-identical", "state-finite"}, done.out
    for entry in done.report["scenarios"]:
        checked = misstep("check", entry["history"]).only
        assert labels_of(checked["findings"]) == labels_of(entry["findings"]), entry["name"]
        assert [checked[key] for key in ("status", "properties")] == [entry["status"], entry["properties"]]


@pytest.mark.parametrize("name", ["fp16_unscale_then_clip", "accumulate_by_index", "oom_handler"])
def test_the_inferred_policy_holds_when_it_is_declared(misstep, python, root, name):
    command = ("--", python, root / "tests/scripts/sound" / f"{name}.py")
    inferred = misstep("test", *command).report["trainer"]
    assert len(inferred) >= 5
    settings = [part for key, value in inferred.items() for part in ("--set", f"trainer.{key}={json.dumps(value)}")]
    done = misstep("test", *settings, *command)
    assert done.code == 0, done.out


AVERAGING = """
    average = [p.detach().clone() for p in model.parameters()]
    def blend(decay=0.9):
        for kept, p in zip(average, model.parameters()):
            kept.lerp_(p.detach(), 1 - decay)
    for i in range(32):
        x, y = draw()
        (nn.functional.cross_entropy(model(x), y) / 4).backward()
        if i % 4 == 3:
            "before" in sys.argv and blend()
            optimizer.step()
            optimizer.zero_grad()
            "warms-up" in sys.argv and blend(i / (i + 10))
            "now-and-then" in sys.argv and i % 8 == 3 and blend()
        "each-batch" in sys.argv and blend()
"""


@pytest.mark.parametrize("when", ["before", "warms-up", "now-and-then", "each-batch"])
def test_an_undeclared_average_moves_at_most_once_for_each_update(misstep, python, script, when):
    done = misstep("test", "--case", "clean", "--", python, script(AVERAGING), when)
    assert causes_in(done) == ({("schedule-follows-updates", "ema")} if when == "each-batch" else set()), done.out
