"""What the older properties find over a whole run."""

import pytest

SCHEDULE = "schedule = torch.optim.lr_scheduler.{}"
SCHEDULES = {
    "CosineAnnealingLR(optimizer, 4)": "warning past-its-end",
    "LambdaLR(optimizer, lambda step: 1 - step / 20)": "warning past-its-end",
    "LinearLR(optimizer, 1, 0, 4)": "warning past-its-end",
    "CosineAnnealingLR(optimizer, 32)": None,
    "CosineAnnealingWarmRestarts(optimizer, 8)": None,
    "CyclicLR(optimizer, 0, 0.01, 4, cycle_momentum=False)": None,
}
AVERAGE = "average = [p.detach().clone() for p in model.parameters()]"
BLEND = "for kept, p in zip(average, model.parameters()): kept.lerp_(p.detach(), {})"
ROLLS_BACK = """
    if all(p.isfinite().all() for p in model.parameters()):
        good = copy.deepcopy(model.state_dict())
    model.load_state_dict(good)
"""
WITHOUT_STATE = "make = lambda: torch.optim.SGD(model.parameters(), 0.1); good = copy.deepcopy(model.state_dict())"


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_does_not_run_past_its_end(loop, check, schedule):
    done = loop(built=SCHEDULE.format(schedule), step="schedule.step()")
    check(done, "schedule-follows-updates", SCHEDULES[schedule])


@pytest.mark.parametrize(
    ("kept", "finding"), [("loss", "warning losses-kept"), ("output", "warning losses-kept"), ("output.detach()", None)]
)
def test_memory_does_not_grow(loop, check, kept, finding):
    setup = "log = []; model.register_forward_hook(lambda _, x, y: globals().update(output=y))"
    check(loop(setup=setup, step=f"log.append({kept})"), "memory-released", finding)


@pytest.mark.parametrize(("order", "finding"), [(1, "error EMA"), (-1, None)])
def test_an_average_does_not_take_poisoned_weights(loop, check, order, finding):
    step = "\n".join([BLEND.format(0.1), ROLLS_BACK.replace("\n    ", "\n")][::order])
    check(loop("--case", "nan_grad@6", setup=WITHOUT_STATE, built=AVERAGE, step=step), "state-finite", finding)


def test_a_rollback_long_after_the_fault_is_waited_for(loop, check):
    done = loop("--case", "nan_loss@1", setup=WITHOUT_STATE + "; loader = DataLoader(data, 4)", end=ROLLS_BACK)
    check(done, "state-finite", "warning rolled-back")
    assert done.code == 0, done.out


@pytest.mark.parametrize(("condition", "finding"), [("True", "warning ema-on-skip"), ("is_applied", None)])
def test_an_average_does_not_take_a_skipped_update(misstep, python, script, check, condition, finding):
    body = f"""
        {AVERAGE}
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for _ in range(16):
            scaler.scale(model(draw()[0]).square().mean()).backward()
            is_applied = finite()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            if {condition}:
                {BLEND.format(0.1)}
    """
    done = misstep("test", "--case", "inf_grad@6", "--", python, script(body))
    check(done, "schedule-follows-updates", finding)


@pytest.mark.parametrize(("count", "finding"), [("0", "error differs"), ("first", None)])
def test_a_resume_keeps_the_count_of_an_average(misstep, python, script, check, count, finding):
    body = f"""
        import os
        {AVERAGE}
        data, first = [draw()[0] for _ in range(16)], 0
        if os.path.exists("last.pt"):
            weights, state, average, first = torch.load("last.pt")
            model.load_state_dict(weights), optimizer.load_state_dict(state)
        for count, i in enumerate(range(first, 16), {count}):
            model(data[i]).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            {BLEND.format("1 / (count + 2)")}
            torch.save([model.state_dict(), optimizer.state_dict(), average, i + 1], "part")
            os.replace("part", "last.pt")
    """
    check(
        misstep("test", "--case", "restart@8", "--resume", "", "--", python, script(body)), "resume-identical", finding
    )


@pytest.mark.parametrize(("limit", "finding"), [("1e9", "warning retries-for-ever"), ("5", None)])
def test_a_handler_for_lack_of_memory_gives_up(misstep, python, script, check, limit, finding):
    body = f"""
        updates = failures = 0
        while updates < 12:
            try:
                model(draw()[0]).square().mean().backward()
                optimizer.step()
                updates, failures = updates + 1, 0
            except torch.OutOfMemoryError:
                if (failures := failures + 1) > {limit}:
                    raise SystemExit("nothing fits")
            optimizer.zero_grad()
    """
    check(misstep("test", "--filter", "alloc_failure@*-", "--", python, script(body)), "patience-exact", finding)


def test_a_cheap_loop_is_followed_to_the_end_of_a_long_epoch(loop):
    setup = "epochs, loader = 1000, DataLoader(ConcatDataset([data] * 18), 1)"
    done = loop(setup=setup, step="if steps == 3: save('early.pt')")
    assert done.report["measured"]["epoch"] == 18 * 128, done.out
    assert done.report["measured"]["batches"] < 18 * 128 + 16


def test_a_cheap_loop_is_followed_to_its_first_save(loop):
    setup = "loader = iter(lambda: (inputs[:4], labels[:4]), None)"
    done = loop(setup=setup, step="if steps % 1000 == 0: save('last.pt')")
    assert (done.only["checkpoints_saved"], done.only["batches_run"] < 1016) == (1, True), done.out
