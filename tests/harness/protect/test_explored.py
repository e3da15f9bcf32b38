"""Random plans of faults find nothing in a careless loop that is protected."""

import pytest
from loop_parts import SCALER

FUSED = """
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 99)
"""
AVERAGE = """
accumulation = 4
average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
update = lambda: (nn.utils.clip_grad_norm_(model.parameters(), 1), optimizer.step(), average.update_parameters(model))
"""
TWO = """
optimizer, head = torch.optim.Adam(model[:3].parameters()), torch.optim.SGD(model[3].parameters(), 0.01, 0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
update = lambda: (optimizer.step(), head.step(), head.zero_grad())
"""
OVERFLOWS = {"grad_overflow", "nan_grad", "inf_grad", "loss_spike"}
# The loop's set-up, the keys of `trainer`, and the plans. There are 2,000 in all.
LOOPS = {
    "plain": ("", {}, 400),
    "ema": (AVERAGE, {"patience": {"limit": 3}}, 400),
    "scaler": (SCALER + "accumulation = 2", {}, 400),
    "fused-scaler": (FUSED + SCALER, {"patience": {"limit": 2}}, 300),
    "two-optimizers": (TWO, {"spike": {"windows": 4}}, 300),
    "two-ranks": ("accumulation = 2", {"ranks": 2}, 200),
}


@pytest.mark.full
@pytest.mark.parametrize("name", LOOPS)
def test_no_plan_finds_an_error_or_a_warning(misstep, python, careless, name):
    setup, trainer, plans = LOOPS[name]
    scenario = {"command": [python, careless(setup=setup)], "protect": True, "trainer": trainer}
    done = misstep("explore", misstep.write("loop.json", scenario), "--cases", plans)
    assert (done.code, done.report["explore"][0]["cases"]) == (0, plans), done.out
    for run in done.report["scenarios"]:
        causes = {finding["cause"] for finding in run["findings"]}
        # An overflow under a finite loss is the scaler's business, and holds no schedule.
        may_overflow = SCALER in setup and any(fault["kind"] in OVERFLOWS for fault in run["faults"])
        assert causes <= ({"advances-on-skip"} if may_overflow else set()), run
