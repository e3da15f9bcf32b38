import pytest
from marks import rows

ROTATES = "if epoch: os.remove(f'{epoch - 1}.pt')"
GUARDED = "if all(p.isfinite().all() for p in model.parameters()): save('last.pt')"
KEEPS = "save('last.pt')\nif epoch == 1: best = {}\nif epoch == 3: {}"
LOADS, SAVES = "model.load_state_dict(best)", "torch.save({'model': best}, 'best.pt')"
CASES = {
    "loads-a-view": ("warning not-copied", "clean", KEEPS.format("model.state_dict()", LOADS)),
    "saves-a-shallow-copy": ("warning not-copied", "clean", KEEPS.format("model.state_dict().copy()", SAVES)),
    "loads-a-copy": (None, "clean", KEEPS.format("copy.deepcopy(model.state_dict())", LOADS)),
    "leaves-a-view-unused": (None, "clean", KEEPS.format("model.state_dict()", "pass")),
    "loads-a-view-into-a-twin": (
        None,
        "clean",
        KEEPS.format("model.state_dict()", "copy.deepcopy(model).load_state_dict(best)"),
    ),
    "renamed": (None, "clean", "save('last.pt')"),
    "in-place": ("warning in-place", "clean", "torch.save(model, 'last.pt')"),
    "a-log-in-place": (None, "clean", "save('last.pt'); torch.save({'loss': loss.detach()}, 'log.pt')"),
    "removes-afterwards": (None, "clean", "save(f'{epoch}.pt')\n" + ROTATES),
    "removes-first": ("warning removed-first", "clean", ROTATES + "\nsave(f'{epoch}.pt')"),
    "copied-in-place": (
        "warning in-place",
        "clean",
        "save('last.pt'); __import__('shutil').copy('last.pt', 'best.pt')",
    ),
    "saves-nan": ("error non-finite", "nan_grad@15", "save('last.pt')"),
    "saves-nan-beside-a-good-one": (
        "warning non-finite",
        "nan_grad@15",
        "save('last.pt')\nif not epoch: save('first.pt')",
    ),
    "tests-first": (None, "nan_grad@23", GUARDED + "\nelse: save('debug.pt')"),
}
IN_CI = ("renamed", "in-place", "saves-nan", "tests-first", "loads-a-view", "loads-a-copy")


@pytest.mark.parametrize("name", rows(CASES, IN_CI))
def test_checkpoint_kept(loop, check, name):
    finding, case, end = CASES[name]
    check(loop("--case", case, end=end), "checkpoint-kept", finding)


def test_a_standard_case_strikes_just_before_a_save(loop, check):
    done = loop("--filter", "nan_grad@*", setup="loader = DataLoader(data, 4)", end="save('last.pt')")
    check(done, "checkpoint-kept", "error non-finite")
