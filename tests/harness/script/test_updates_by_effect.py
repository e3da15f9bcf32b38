"""An update is known by its effect: through master weights, buffers of the loop's own, or no call of `step` at all."""

import pytest

# Each style defines `gather`, for after a backward pass, `update` and `clear`. With `stale`, `clear` misses a part.
LOOP = """
    weights = list(model.parameters())
    stale = "stale" in sys.argv
    def gather(): pass
    def sound(): return finite()
    clear = model.zero_grad
    exec(sys.argv[1])
    for i in range(24):
        x, y = draw()
        (nn.functional.cross_entropy(model(x.to(weights[0].dtype)).float(), y) / 4).backward()
        gather()
        if i % 4 == 3:
            if "unguarded" in sys.argv or sound():
                with torch.no_grad():
                    update()
            clear()
"""
BUFFERS = """
sums = [torch.zeros_like(p) for p in weights]
def sound(): return all(each.isfinite().all() for each in sums)
def clear():
    for each in [] if stale else sums:
        each.zero_()
def gather():
    torch._foreach_add_(sums, [p.grad for p in weights])
    model.zero_grad()
"""
STYLES = {
    "other-method": """
class Descent(torch.optim.Optimizer):
    def advance(self):
        for p in weights:
            p.data -= 0.1 * p.grad
update = Descent(weights, {}).advance
clear = (lambda: None) if stale else model.zero_grad
""",
    "outside-pytorch": """
import ctypes
def update():
    for p in weights:
        new = (p - 0.1 * p.grad).contiguous()
        ctypes.memmove(p.data_ptr(), new.data_ptr(), p.nbytes)
clear = (lambda: None) if stale else model.zero_grad
""",
    "masters": """
import copy
precise = copy.deepcopy(model)
model.bfloat16()
optimizer = torch.optim.AdamW(precise.parameters())
def update():
    for master, p in zip(precise.parameters(), weights):
        master.grad = p.grad.float()
    nn.utils.clip_grad_norm_(precise.parameters(), 0.5)
    optimizer.step()
    model.load_state_dict(precise.state_dict())
clear = (lambda: None) if stale else model.zero_grad
""",
    "flat-master": """
flat = nn.Parameter(nn.utils.parameters_to_vector(weights).detach().clone())
flat.grad = torch.zeros_like(flat)
optimizer = torch.optim.AdamW([flat])
def sound(): return flat.grad.isfinite().all()
def gather():
    flat.grad += nn.utils.parameters_to_vector(p.grad for p in weights)
    model.zero_grad()
def update():
    optimizer.step()
    for p, part in zip(weights, flat.split([p.numel() for p in weights])):
        p.copy_(part.view_as(p))
clear = (lambda: None) if stale else lambda: flat.grad.zero_()
""",
    "buffers-to-grad": BUFFERS
    + """
def update():
    for p, each in zip(weights, sums):
        p.grad = each.clone()
    optimizer.step()
    model.zero_grad()
""",
    "adam-by-hand": BUFFERS
    + """
first, second = ([torch.zeros_like(p) for p in weights] for _ in range(2))
def update():
    for p, g, m, v in zip(weights, sums, first, second):
        m.lerp_(g, 0.1)
        v.lerp_(g * g, 0.01)
    torch._foreach_addcdiv_(weights, first, [v.sqrt() + 1e-8 for v in second], -1e-3)
""",
    "main-grad-in-hooks": BUFFERS
    + """
def move(p):
    p.main_grad.add_(p.grad)
    p.grad = None
for p, each in zip(weights, sums):
    p.main_grad = each
    p.register_post_accumulate_grad_hook(move)
def gather(): pass
class Signs(torch.optim.Optimizer):
    def step(self):
        for p in weights:
            p.sub_(1e-3 * p.main_grad / (p.main_grad.abs() + 1e-8))
update = Signs(weights, {}).step
""",
}


def causes_in(done):
    return {(finding["property"], finding["cause"]) for finding in done.report["findings"]}


@pytest.mark.parametrize("hook", ["", "weight.register_post_accumulate_grad_hook(halve)"], ids=["plain", "halving"])
def test_hundreds_of_parameters_are_weighed_as_a_few_are(misstep, python, script, hook):
    name = script("""
        model = nn.ModuleList(nn.Linear(8, 4) for _ in range(int(sys.argv[1])))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        def halve(weight):
            weight.grad /= 2
        for weight in model.parameters():
            exec(sys.argv[2])
        for i in range(12):
            x, y = draw()
            (nn.functional.cross_entropy(sum(layer(x) for layer in model), y) / 2).backward()
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()
    """)
    few, many = (misstep("test", "--case", "clean", "--", python, name, layers, hook).only for layers in (2, 150))
    weights = [[batch["weight"] for each in run["windows"] for batch in each["batches"]] for run in (few, many)]
    assert weights[1] == pytest.approx(weights[0], rel=1e-4) and many["properties"] == few["properties"]


@pytest.mark.any_torch
@pytest.mark.parametrize("style", STYLES)
def test_a_sound_update_is_verified(misstep, python, script, style):
    cases = ("--case", "clean", "--case", "nan_grad@5", "--case", "nan_loss@7")
    done = misstep("test", *cases, "--", python, script(LOOP), STYLES[style])
    assert (done.code, causes_in(done), done.report["measured"]["accumulation"]) == (0, set(), 4), done.out
    for case in done.scenarios.values():
        assert [case["properties"][name] for name in ("accumulation-exact", "batch-used-once")] == ["held"] * 2
    weights = [batch["weight"] for batch in done.scenarios["clean"]["windows"][1]["batches"]]
    assert weights == pytest.approx([0.25] * 4, rel=0.02)


@pytest.mark.parametrize("style", STYLES)
def test_its_bugs_are_found(misstep, python, script, style):
    cases = ("--case", "clean", "--case", "nan_grad@5")
    done = misstep("test", *cases, "--", python, script(LOOP), STYLES[style], "stale", "unguarded")
    assert causes_in(done) == {("batch-used-once", "used-twice"), ("state-finite", "weights")}, done.out


def test_a_gradient_that_is_only_logged_before_it_is_cleared_is_lost(misstep, python, script):
    style = """
log = []
def gather():
    log.append([p.grad.clone() for p in weights])
    i % 4 == 3 or model.zero_grad()
def update():
    for p in weights:
        p.sub_(0.1 * p.grad)
"""
    done = misstep("test", "--case", "clean", "--", python, script(LOOP), style)
    assert ("batch-used-once", "lost") in causes_in(done), done.out


def test_a_change_of_the_weights_beside_the_step_is_no_update(misstep, python, script):
    done = misstep(
        "test",
        "--case",
        "clean",
        "--",
        python,
        script(LOOP),
        "update = optimizer.step\ndef gather(): weights[0].data[0].zero_(); weights[0].data.mul_(0.999)",
    )
    assert (done.code, causes_in(done), done.report["measured"]["accumulation"]) == (0, set(), 4), done.out
