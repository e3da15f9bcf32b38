"""`misstep protect` on one rank and on two."""

import re

import pytest

FP16 = """
    scaler = torch.amp.GradScaler("cpu")
    backward = lambda loss: scaler.scale(loss).backward()
    update = lambda: (scaler.step(optimizer), scaler.update())
"""


@pytest.fixture
def protect(misstep, python, careless):
    def run(*options, ranks=1, **parts):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
        done = misstep("protect", *options, "--", python, *launcher, careless(**parts))
        done.said = re.findall(r"^misstep: (.*)", done.err, re.MULTILINE)
        done.ends = re.findall(r"ends (True|False) (\d+)", done.out)
        done.capsules = sorted(misstep.folder.glob("misstep-out/*"))
        return done

    return run


def test_memory_that_runs_out_in_its_own_work_does_not_end_the_protection(protect):
    setup = """
        bad, norms = (9,), torch._foreach_norm
        def refuse_once(*args, **kwargs):
            torch._foreach_norm = norms
            raise torch.OutOfMemoryError("CUDA out of memory")
        torch._foreach_norm = refuse_once
    """
    done = protect(setup=setup)
    assert done.said[0] == "a window in which memory runs out may go unprotected"
    assert (done.code, done.ends) == (0, [("True", "31")]), done.err


def test_a_healthy_run_has_a_summary_and_leaves_no_file(protect):
    done = protect()
    assert (done.code, done.said, done.ends) == (0, ["protected 32 windows: none skipped"], [("True", "32")]), done.err
    assert done.capsules == []


@pytest.mark.any_torch
def test_each_skip_is_a_line_and_its_cause_has_a_capsule_that_replays(misstep, protect):
    done = protect(setup="bad, accumulation = (5, 13), 4")
    (capsule,) = done.capsules
    assert done.said == [
        f"skipped window 1 on rank 0: the loss of batch 5 is nan; its capsule is {capsule}",
        f"skipped window 3 on rank 0: the loss of batch 13 is nan; the capsule of an earlier one is {capsule}",
        "protected 8 windows: 2 skipped (2 for a loss)",
    ]
    assert (done.code, done.ends) == (0, [("True", "6")])
    replayed = misstep("replay", capsule)
    assert replayed.code == 1 and "batch 5" in replayed.out, replayed.out


def test_a_gradient_that_is_bad_under_a_finite_loss_replays_too(misstep, protect):
    setup = "backward = lambda loss: (loss + (model[0].bias * (batch != 6)).square().sum().sqrt()).backward()"
    done = protect(setup=setup)
    assert done.said[0].startswith("skipped window 6 on rank 0: 1 of its 6 gradients are not finite; its capsule")
    replayed = misstep("replay", *done.capsules)
    assert replayed.code == 1 and "SqrtBackward" in replayed.out, replayed.out


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_spike_has_a_capsule_whose_replay_names_the_sample(misstep, protect, ranks):
    setup = """
        accumulation = 2
        bare = getattr(model, "module", model)  # A second call of DDP would overwrite the buffers that backward needs.
        backward = lambda loss: (loss + (bare(x)[:, 0] * (x[:, 1] > 50)).sum() * 1000).backward()
        draw = torch.randn
        def randn(*shape):
            x = draw(*shape)
            x[3, 1] += 100 * (batch == 20 and rank == ranks - 1)
            return x
        torch.randn = randn
    """
    done = protect("--set", "trainer.spike.factor=20", ranks=ranks, setup=setup)
    (capsule,) = done.capsules
    assert re.fullmatch(rf"skipped window 10 on rank 0: .* times the usual one; its capsule is {capsule}", done.said[0])
    replayed = misstep("replay", capsule)
    assert (replayed.code, replayed.report["diagnosis"]["samples"]) == (1, [3]), replayed.out
    assert f"batch 20 on rank {ranks - 1} took the gradient's norm to" in replayed.out
    script = misstep.folder / "train.py"
    script.write_text(script.read_text().replace("* 1000", "* 0"))
    assert "the spike did not come back" in misstep("replay", capsule).out


@pytest.mark.parametrize("options", [(), ("--set", "trainer.spike.factor=1000")], ids=["plain", "spike"])
def test_a_healthy_window_reads_values_once_and_leaves_nothing_behind(protect, options):
    """On a GPU each of these calls waits for the device. The optimizers share their backward passes."""
    setup = """
        import gc
        optimizer, head = (torch.optim.SGD(part.parameters(), 0.01) for part in (model[:3], model[3]))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        update = lambda: (nn.utils.clip_grad_norm_(model.parameters(), 1), optimizer.step(), head.step())
        reads, names = [], {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"}
        for name in names:
            plain = getattr(torch.Tensor, name)
            setattr(torch.Tensor, name, lambda *args, plain=plain: reads.append(1) or plain(*args))
    """
    end = """
        def windows(count):
            reads.clear()
            for _ in range(count):
                backward(F.cross_entropy(model(x), y)), update(), model.zero_grad()
            waits = len(reads)
            gc.collect()
            return waits, len(gc.get_objects())
        (_, before), (waits, after) = windows(300), windows(600)
        print("waits", waits, "grew", after - before)
    """
    done = protect(*options, setup=setup, end=end)
    waits, grew = map(int, re.search(r"waits (\d+) grew (-?\d+)", done.out + done.err).groups())
    assert (waits, done.said) == (600, ["protected 932 windows: none skipped"])
    assert grew < 60


def test_capsules_are_capped(protect):
    done = protect(backward="if batch < 6: list(model.parameters())[batch].grad.fill_(math.nan)")
    assert len(done.capsules) == 3 and done.said[3].endswith("no more than 3 capsules are saved"), done.err


@pytest.mark.parametrize(
    ("options", "bad", "stops_at"),
    [
        ((), "range(3, 32)", 13),
        (("--set", "trainer.patience.limit=2"), "(3, 4, 6, 7, 8)", 8),
        (("--set", 'trainer.patience={"limit": 2, "reset": "never"}'), "(3, 4, 6, 7, 8)", 6),
        (("--set", "trainer.patience=null"), "range(3, 32)", None),
    ],
)
def test_patience_stops_even_a_loop_that_catches_exceptions(protect, options, bad, stops_at):
    setup = f"""
        bad = {bad}
        def update():
            try: optimizer.step()
            except Exception: pass
    """
    done = protect(*options, setup=setup)
    stops = [line.split(",")[0] for line in done.said if line.startswith("stopped")]
    assert (done.code, stops) == ((1, [f"stopped at window {stops_at}"]) if stops_at else (0, [])), done.err


def test_overflows_cost_patience_only_once_no_back_off_can_answer_them(protect):
    backward = "if batch >= 3: model[0].bias.grad.fill_(math.inf)"
    done = protect("--set", "trainer.patience.limit=1", setup=FP16, backward=backward)
    assert [line[:21] for line in done.said[:3]] == [
        "skipped window 11 on ",
        "skipped window 12 on ",
        "stopped at window 12,",
    ]
    assert done.said[3] == "protected 13 windows: 2 skipped (2 for a gradient); the GradScaler backed off 8 times"


def test_a_loop_that_skips_by_itself_is_left_to_it(protect):
    done = protect(setup="bad = (3,)", backward="if not loss.isfinite(): optimizer.zero_grad(); continue")
    assert done.said == ["protected 31 windows: none skipped"]


@pytest.mark.parametrize("bad", [0, 3])
def test_a_scheduler_that_steps_the_optimizer_is_not_held(protect, bad):
    setup = f"""
        class Both(torch.optim.lr_scheduler.ExponentialLR):
            def step(self):
                super().step()
                if self.last_epoch: self.optimizer.step()
        bad, scheduler, update = ({bad},), Both(optimizer, 0.99), lambda: None
    """
    assert protect(setup=setup).said[-1] == "protected 32 windows: 1 skipped (1 for a loss)"


@pytest.mark.any_torch
@pytest.mark.parametrize("closure", ["None", "lambda: loss"])
def test_an_optimizer_that_needs_every_gradient_and_counts_its_steps_is_not_called(protect, closure):
    setup = f"""
        class Signs(torch.optim.Optimizer):
            steps = 0
            def step(self, closure=None):
                loss = closure and closure()
                self.steps += 1
                for each in self.param_groups[0]["params"]:
                    each.data -= 0.01 * each.grad.sign()
                return loss
        bad, optimizer, results = (3,), Signs(model.parameters(), {{}}), []
        update = lambda: results.append(optimizer.step({closure}) is not None)
    """
    done = protect(setup=setup, end="print('steps', optimizer.steps, sum(results))")
    assert done.ends[0][0] == "True" and f"steps 31 {32 * (closure != 'None')}" in done.out, done.err


def test_the_capsule_of_a_batch_with_several_passes_replays_the_bad_one(misstep, protect):
    second = "F.cross_entropy(model(torch.ones(8, 6).cumsum(0)), y).backward()"
    done = protect(setup="bad = (5,)", backward=second)
    replayed = misstep("replay", *done.capsules)
    assert replayed.code == 1 and "sample 0 of the batch" in replayed.out, replayed.out


def test_a_call_in_inference_mode_does_not_end_the_protection(protect):
    done = protect(setup="bad = (0,)\nwith torch.inference_mode(): model(torch.randn(8, 6))")
    assert (done.ends, len(done.said)) == ([("True", "31")], 2), done.err


def test_a_rate_that_is_computed_by_hand_is_reported_once(protect):
    setup = "bad = (3, 9); scheduler.step = lambda: optimizer.param_groups[0].update(lr=0.01 / (1 + batch))"
    assert sum("learning rate is not held" in line for line in protect(setup=setup).said) == 1


@pytest.mark.parametrize(
    "rename", ["", "os.replace('part', 'last.pt')", "__import__('shutil').move('part', 'last.pt')"]
)
def test_a_good_file_is_kept_from_weights_that_are_not_finite(protect, rename):
    step = f"""
        if batch == 31: model[0].bias.data.fill_(math.nan)
        torch.save({{"model": model.state_dict(), "best": torch.tensor(math.inf)}}, "{"part" if rename else "last.pt"}")
        {rename}
    """
    end = "print([bool(torch.load(f'last.pt{s}')['model']['0.bias'].isfinite().all()) for s in ('', '.nonfinite')])"
    done = protect(step=step, end=end)
    assert "[True, False]" in done.out and "last.pt is kept" in done.said[0], done.err


@pytest.mark.parametrize(
    ("setup", "said"),
    [
        ("update = lambda: scheduler.optimizer.zero_grad()", "nothing was protected"),
        (
            "model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())",
            "the run goes on unprotected: its optimizer steps inside the backward pass",
        ),
    ],
)
def test_on_a_loop_that_it_cannot_follow_it_says_so_once(protect, setup, said):
    done = protect(setup=setup)
    assert (done.code, [line[: len(said)] for line in done.said]) == (0, [said]), done.err


@pytest.mark.parametrize(
    "setup", [pytest.param("", id="fp32"), pytest.param(FP16, id="scaler", marks=pytest.mark.full)]
)
def test_all_ranks_skip_and_hold_their_schedule_for_one_rank_s_loss(protect, setup):
    done = protect(ranks=2, setup=f"{setup}\n    bad = (5,)")
    (capsule,) = done.capsules
    assert done.said == [
        f"skipped window 5 on rank 1: the loss of batch 5 is nan; its capsule is {capsule}",
        "protected 32 windows: 1 skipped (1 for a loss)",
    ]
    assert done.ends == [("True", "31")] * 2


@pytest.mark.full
def test_patience_stops_every_rank(protect):
    done = protect("--set", "trainer.patience.limit=1", ranks=2, setup="bad = range(5, 32)")
    assert done.code != 0 and done.ends == [] and "stopped at window 6" in done.err


@pytest.mark.full
def test_a_rank_does_not_skip_alone(protect):
    done = protect(ranks=2, backward="if (batch, rank) == (30, 1): model.module[0].bias.grad.fill_(math.nan)")
    assert "the run goes on unprotected: only 1 of 2 ranks have a bad gradient, and must not skip alone" in done.said


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("trainer.accumulation=4", "can impose only trainer.patience and trainer.spike"),
        ("trainer.patience.counts=loss", 'can count only by "window"'),
        ("trainer.patience.reset=epoch", "sees no epochs"),
        ("trainer.spike.factr=3", 'did you mean "factor"'),
    ],
)
def test_a_key_that_it_cannot_impose_is_refused_before_anything_runs(misstep, assignment, cause):
    done = misstep("protect", "--set", assignment, "--", "touch", "ran")
    assert (done.code, (misstep.folder / "ran").exists()) == (2, False)
    assert assignment in done.err and cause in done.err, done.err
