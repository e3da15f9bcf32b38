import pytest
from marks import rows

DROPOUT = "model.insert(2, nn.Dropout(0.2))"
NORM = "model.insert(1, nn.BatchNorm1d(16))"
FUNCTIONAL = """
    class Drop(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.2{})
    model.insert(2, Drop())
"""
SCORE = "with torch.no_grad(): print((model(held_out).argmax(1) == held_labels).float().mean().item())"
SCORED_OUTSIDE = "with torch.no_grad(): f1_score(held_labels, model(held_out).argmax(1).numpy(), average='macro')"
TEACHER = """
    model.insert(2, nn.Dropout(0.2))
    teacher = copy.deepcopy(model)
    def cost(x, y):
        with torch.no_grad():
            soft = teacher(x + 0.1)
            print(F.cross_entropy(soft, y).item())
        return F.mse_loss(model(x), soft)
"""
SCORES_FIRST = """
    model.insert(1, nn.BatchNorm1d(16))
    def cost(x, y):
        with torch.no_grad():
            print(F.cross_entropy(model(x), y).item())
        return F.cross_entropy(model(x + 0.1), y)
"""
ATTACK = """
    near = held_out.clone().requires_grad_()
    near = near + 0.1 * torch.autograd.grad(F.cross_entropy(model(near), held_labels), near)[0].sign()
    with torch.no_grad(): print((model(near).argmax(1) == held_labels).float().mean().item())
"""
WITH_GRAPH = "print(F.cross_entropy(model(held_out), held_labels).item())"
SECOND_STAGE = """
    if epoch:
        optimizer.zero_grad()
        F.cross_entropy(model(held_out), held_labels).backward()
        optimizer.step()
"""
TARGET_WITH_GRAPH = """
    aim = model(held_out).detach()
    optimizer.zero_grad()
    F.mse_loss(aim, model(held_out + 0.1)).backward()
    optimizer.step()
"""
CASES = {
    "evaluates-with-a-graph": ("error evaluation-moves-state", {"setup": NORM, "end": WITH_GRAPH}),
    "in-eval-mode-with-a-graph": (None, {"setup": NORM, "end": f"model.eval(); {WITH_GRAPH}; model.train()"}),
    "trains-on-other-data-too": (None, {"setup": NORM, "end": SECOND_STAGE}),
    "a-detached-target": (None, {"setup": NORM, "end": TARGET_WITH_GRAPH}),
    "training-accuracy-with-a-graph": (None, {"setup": NORM, "step": "(model(x + 0.1).argmax(1) == y).sum().item()"}),
    "dropout": (None, {"setup": DROPOUT, "end": "evaluate()"}),
    "scored-by-scikit-learn": (
        "warning evaluates-with-dropout",
        {"setup": DROPOUT + "; from sklearn.metrics import f1_score", "end": SCORED_OUTSIDE},
    ),
    "samples-for-numpy": (
        None,
        {"setup": DROPOUT, "end": "with torch.no_grad(): print(model(held_out).numpy().max())"},
    ),
    "left-in-eval": ("warning left-in-eval", {"setup": DROPOUT, "end": "evaluate(); model.eval()"}),
    "left-in-eval-by-a-pass-with-a-graph": ("warning left-in-eval", {"setup": NORM, "end": "model.eval()(held_out)"}),
    "off-throughout": (None, {"setup": DROPOUT + ".eval()", "end": "evaluate(); model.eval()"}),
    "frozen-norm-thaws": ("warning turned-on", {"setup": NORM + "[1].eval()", "end": "evaluate()"}),
    "norm-frozen-later": (None, {"setup": NORM, "end": "evaluate(); model[1].eval()"}),
    "evaluates-with-dropout": ("warning evaluates-with-dropout", {"setup": DROPOUT, "end": SCORE}),
    "evaluates-with-norm": ("error evaluation-moves-state", {"setup": NORM, "end": SCORE}),
    "functional-without-flag": (
        "warning evaluates-with-dropout",
        {"setup": FUNCTIONAL.format(""), "end": "evaluate()"},
    ),
    "functional": (None, {"setup": FUNCTIONAL.format(", self.training"), "end": "evaluate()"}),
    "mc-dropout": (
        None,
        {
            "setup": DROPOUT,
            "end": "with torch.no_grad(): F.cross_entropy(sum(model(held_out) for _ in 'ab'), held_labels)",
        },
    ),
    "update-bn": (None, {"setup": NORM, "end": "torch.optim.swa_utils.update_bn(loader, model)"}),
    "samples": (None, {"setup": NORM, "end": "with torch.no_grad(): print(model(torch.randn(8, 8)).mean().item())"}),
    "teacher": (None, {"setup": TEACHER}),
    "training-accuracy": (
        None,
        {"setup": NORM, "step": "with torch.no_grad(): (model(x).argmax(1) == y).sum().item()"},
    ),
    "training-accuracy-on-other-inputs": (
        None,
        {"setup": NORM, "step": "with torch.no_grad(): (model(x + 0.1).argmax(1) == y.data).sum().item()"},
    ),
    "training-accuracy-before-the-step": (None, {"setup": SCORES_FIRST}),
    "evaluates-under-attack-with-norm": ("error evaluation-moves-state", {"setup": NORM, "end": ATTACK}),
}
IN_CI = ("dropout", "teacher", "evaluates-with-dropout", "evaluates-with-a-graph", "trains-on-other-data-too")
ANY_TORCH = ("left-in-eval", "evaluates-with-norm")


@pytest.mark.parametrize("name", rows(CASES, IN_CI, ANY_TORCH))
def test_modes_consistent(loop, check, name):
    finding, parts = CASES[name]
    check(loop(**parts), "modes-consistent", finding)


ON_TWO_RANKS = {
    "first-rank-starts-in-eval": ("warning left-in-eval", DROPOUT, "if rank == 0: model.eval()"),
    "last-rank-starts-in-eval-inside-ddp": ("warning left-in-eval", DROPOUT, "if rank == 1: model.module.eval()"),
    "one-rank-evaluates-first": (None, DROPOUT, "if rank == 0: evaluate()"),
    "off-on-both": (None, DROPOUT, "model.eval()"),
}


@pytest.mark.parametrize("name", rows(ON_TWO_RANKS, ["first-rank-starts-in-eval"]))
def test_the_ranks_start_in_one_mode(loop, check, name):
    finding, setup, built = ON_TWO_RANKS[name]
    check(loop("--ranks", 2, setup=setup, built=built), "modes-consistent", finding)
