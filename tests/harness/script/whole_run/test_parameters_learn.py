import pytest
from marks import rows

HEAD_ONLY = "make = lambda: torch.optim.Adam(model[2].parameters())"
THROUGH = "cost = lambda x, y: F.cross_entropy(model[2]({}), y)"
HALF = """
    side = model[2].side = nn.Linear(8, 4)
    def cost(x, y):
        with torch.autocast("cpu", torch.float16):
            main, other = model(x), side(x)
        return F.cross_entropy(main.float(), y) + {} * other.float().square().mean()
"""
ADAPTER = """
    model.requires_grad_(False)
    down, up = nn.Linear(8, 2, bias=False), nn.Linear(2, 4, bias=False)
    make = lambda: torch.optim.AdamW([down.weight, up.weight, model[2].bias.requires_grad_()])
    cost = lambda x, y: F.cross_entropy(model(x) + up(down(x)), y)
    nn.init.zeros_(up.weight)
"""
EXPERTS = """
    idle = model[2].expert = nn.Linear(8, 4)
    cost = lambda x, y: F.cross_entropy(model(x), y) + idle(x[: 0 if steps < {} else 4]).sum() / 100
"""
PURE_BF16 = """
    model.insert(1, nn.LayerNorm(16)).bfloat16()
    make = lambda: torch.optim.Adam(model.parameters(), {})
    cost = lambda x, y: F.cross_entropy(model(x.bfloat16()).float(), y)
"""
LISTED = """
    class Tail(nn.Module):
        def forward(self, x):
            return self.layers[0](x)
    model.append(Tail())[3].layers = {}
"""
CASES = {
    "sound": (None, {}),
    "left-out": ("warning in-no-optimizer", {"setup": HEAD_ONLY}),
    "in-a-plain-list": ("warning in-no-optimizer", {"setup": LISTED.format("[nn.Linear(4, 4)]")}),
    "in-a-module-list": (None, {"setup": LISTED.format("nn.ModuleList([nn.Linear(4, 4)])")}),
    "hidden-in-eval-mode": (None, {"setup": LISTED.format("[nn.Linear(4, 4).eval()]")}),
    "frozen": (None, {"setup": "model[0].requires_grad_(False)"}),
    "frozen-in-eval-mode": (None, {"setup": HEAD_ONLY + "; model[0].eval()"}),
    "unfrozen-later": (
        None,
        {
            "setup": HEAD_ONLY + "; model[0].requires_grad_(False)",
            "end": "if epoch == 0: optimizer.add_param_group({'params': model[0].requires_grad_().parameters()})",
        },
    ),
    "new-head": ("error replaced", {"built": "model[2] = nn.Linear(16, 4)"}),
    "copied-layer": ("error replaced", {"built": "model[0] = copy.deepcopy(model[0])"}),
    "unused-head": (None, {"setup": "side = model[2].side = nn.Linear(8, 2)", "step": "side(x)"}),
    "detached": ("warning detached", {"setup": THROUGH.format("model[:2](x).detach()")}),
    "under-no-grad": (None, {"setup": THROUGH.format("torch.no_grad()(lambda: model[0](x))()")}),
    "rounded": ("warning no-slope", {"setup": THROUGH.format("model[0](x).round()")}),
    "straight-through": (None, {"setup": THROUGH.format("(h := model[0](x)) + (h.round() - h).detach()")}),
    "underflow": ("warning underflow", {"setup": HALF.format(1e-9)}),
    "fp16": (None, {"setup": HALF.format(1)}),
    "adapter": (None, {"setup": ADAPTER}),
    "adapter-of-zeros": ("warning stuck-at-zero", {"setup": ADAPTER, "built": "nn.init.zeros_(down.weight)"}),
    "expert-waits": (None, {"setup": EXPERTS.format(20)}),
    "expert-never-chosen": (None, {"setup": EXPERTS.format(1000)}),
    "small-steps-in-bf16": ("warning rounded-away", {"setup": PURE_BF16.format(1e-4)}),
    "large-steps-in-bf16": (None, {"setup": PURE_BF16.format(1e-2)}),
    "second-optimizer-idle": (
        "warning never-stepped",
        {"setup": HEAD_ONLY, "built": "second = torch.optim.Adam(model[0].parameters())"},
    ),
    "listed-twice": (
        "warning listed-twice",
        {"setup": "make = lambda: torch.optim.SGD([*model.parameters(), model[0].weight], 0.1)"},
    ),
    "new-optimizer-each-epoch": ("warning state-reset", {"epoch": "optimizer = make()"}),
    "new-optimizer-each-round": (
        None,
        {
            "built": "start = copy.deepcopy(model.state_dict())",
            "epoch": "model.load_state_dict(start); optimizer = make()",
        },
    ),
}
IN_CI = ("sound", "frozen", "new-head", "in-a-plain-list", "underflow", "adapter", "expert-waits")


@pytest.mark.parametrize("name", rows(CASES, IN_CI, any_torch=["detached"]))
def test_parameters_learn(loop, check, name):
    finding, parts = CASES[name]
    check(loop(**parts), "parameters-learn", finding)


def test_a_scenario_that_expects_findings_is_judged_on_the_whole_run_only_if_it_says_so(loop, misstep, python):
    loop(setup=HEAD_ONLY)
    for warned in ([], ["parameters-learn"]):
        done = misstep.run({"command": [python, "train.py"], "expect": {"warned": warned}})
        assert (done.code, [finding["property"] for finding in done.only["findings"]]) == (0, warned), done.out
