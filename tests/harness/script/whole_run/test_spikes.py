import pytest

LOOP = """
    norms = []
    for _ in range(24):
        x, y = draw()
        nn.functional.cross_entropy(model(x), y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), {limit})
        if {skips} and norms and norm > 10 * torch.stack(norms[-4:]).median():
            {clear}
            continue
        norms.append(norm)
        optimizer.step(), optimizer.zero_grad()
"""
DECLARED = ("--set", 'trainer.spike={"factor": 10, "windows": 4}')


def spike(misstep, python, script, *options, limit=1, skips=True, clear="optimizer.zero_grad()"):
    body = LOOP.format(limit=limit, skips=skips, clear=clear)
    done = misstep("test", "--case", "loss_spike@8", *options, "--", python, script(body))
    return done, {(each["severity"], each["property"], each["cause"]) for each in done.report["findings"]}


def test_a_loop_may_skip_a_spike_as_it_declares(misstep, python, script):
    done, findings = spike(misstep, python, script, *DECLARED)
    assert (done.code, findings) == (0, set()), done.out
    assert "on loss_spike it skips the window" in done.out and "declared `spike`" not in done.out


@pytest.mark.parametrize("limit", [1, "1e9"])
def test_a_loop_need_not_skip_a_spike_unless_it_declares_that(misstep, python, script, limit):
    assert spike(misstep, python, script, limit=limit, skips=False)[1] == set()
    declared = spike(misstep, python, script, *DECLARED, limit=limit, skips=False)[1]
    assert declared == {("error", "skip-is-noop", "spike-applied")}


def test_a_spike_that_is_skipped_and_not_cleared_is_found(misstep, python, script):
    done, findings = spike(misstep, python, script, clear="pass")
    assert findings == {("warning", "accumulation-exact", "carried-window")}, done.out
