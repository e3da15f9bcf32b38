import pytest

LOOP = """
    import os, signal
    data, first, step, leaving = [draw() for _ in range(32)], 0, 0, []
    def save(done, name="part"):
        torch.save([model.state_dict(), optimizer.state_dict(), done], name)
        os.replace(name, "last.pt")
    if os.path.exists("last.pt"):
        weights, state, first = torch.load("last.pt")
        model.load_state_dict(weights), optimizer.load_state_dict(state)
    def handler(*_):
        {handler}
    if {has_handler}:
        signal.signal(signal.SIGTERM, handler)
    for step in range(first, 32):
        (nn.functional.cross_entropy(model(data[step][0]), data[step][1]) / 2).backward()
        if step % 2:
            optimizer.step(), optimizer.zero_grad()
            if leaving or step % {every} == {every} - 1:
                save(step + 1, {name})
            if leaving:
                {leave}
"""
FLAG = "leaving.append(1)"


def preempt(misstep, python, script, *options, handler="", every=8, name="'part'", leave="sys.exit(143)"):
    body = LOOP.format(handler=handler or "pass", has_handler=bool(handler), every=every, name=name, leave=leave)
    done = misstep("test", *options, "--resume", "", "--", python, script(body))
    return done, {(each["severity"], each["property"], each["cause"]) for each in done.report["findings"]}


@pytest.mark.parametrize(
    ("parts", "lost"),
    [
        ({}, 3),
        ({"handler": FLAG}, 0),
        pytest.param({"handler": FLAG, "leave": "break"}, 0, marks=pytest.mark.full),
        pytest.param({"handler": "raise KeyboardInterrupt"}, 3, marks=pytest.mark.full),
        pytest.param({"handler": "print('no')"}, 0, marks=pytest.mark.full),
    ],
    ids=["no-handler", "flag", "flag-and-break", "raises", "ignores"],
)
def test_a_sound_loop_resumes_after_sigterm(misstep, python, script, parts, lost):
    done, findings = preempt(misstep, python, script, "--case", "preempt@11", **parts)
    assert (done.code, findings) == (0, set()), done.out
    (restart,) = done.only["restarts"]
    assert (restart["kind"], restart["batch"], restart["batches_lost"]) == ("preempt", 11, lost)


def test_a_save_inside_a_window_loses_its_gradient(misstep, python, script):
    _, findings = preempt(misstep, python, script, "--tag", "preempt", handler="save(step); sys.exit(0)")
    assert findings == {("error", "resume-identical", "differs")}


@pytest.mark.full
def test_a_handler_that_crashes_is_found(misstep, python, script):
    done, findings = preempt(misstep, python, script, "--case", "preempt@11", handler="save(epoch)")
    assert findings == {("error", "recovers", "crash-on-sigterm")}, done.out


@pytest.mark.parametrize("name", ["'part'", "'last.pt'"])
def test_a_kill_in_the_last_save_must_leave_a_good_checkpoint(misstep, python, script, name):
    done, findings = preempt(misstep, python, script, "--case", "preempt:save@11", handler=FLAG, name=name)
    assert findings == (set() if name == "'part'" else {("error", "resume-identical", "cannot-resume")}), done.out


@pytest.mark.full
def test_a_loop_that_saves_only_on_sigterm_is_tested_by_that(misstep, python, script):
    done, findings = preempt(misstep, python, script, "--tag", "preempt", "--tag", "restart", handler=FLAG, every=99)
    assert (done.code, findings) == (0, set()), done.out
    assert {name.partition("@")[0] for name in done.scenarios} == {"preempt"}
