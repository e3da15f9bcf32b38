"""Epochs of a million batches."""

import pytest

LOOP = """
    import os
    from torch.utils.data import DataLoader, Dataset
    class Many(Dataset):
        def __len__(self):
            return 2_000_004
        def __getitem__(self, index):
            return torch.randn(8, generator=torch.Generator().manual_seed(index)), index % 4
    loader, held_out = DataLoader(Many(), 2), DataLoader(Many(), 2, sampler=range({held_out}))
    model.insert(1, nn.Dropout(0.1))
    for epoch in range(100):
        {begin}
        for i, (x, y) in enumerate(loader):
            (nn.functional.cross_entropy(model(x), y) / 4).backward()
            if (i + 1) % 4 == 0{or_last}:
                if finite():
                    optimizer.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            losses = [nn.functional.cross_entropy(model(x), y).item() for x, y in held_out]
        torch.save(model.state_dict(), "part")
        os.replace("part", "last.pt")
"""
BY_LENGTH = " or i + 1 == len(loader)"


def run(misstep, python, script, *options, begin="model.train()", or_last=BY_LENGTH, held_out=10**6):
    body = LOOP.format(begin=begin, or_last=or_last, held_out=held_out)
    options = options or ("--case", "clean/short")
    done = misstep("test", *options, "--", python, script(body))
    assert done.code == 0, done.out
    assert all(each["message"].endswith("(seen with shortened epochs)") for each in done.report["findings"])
    return done, {each["cause"] for each in done.report["findings"]} - {"light-tail"}


def test_a_sound_loop_is_followed_through_its_epoch_ends(misstep, python, script):
    done, causes = run(misstep, python, script, "--filter", "*/short")
    assert causes == set(), done.out
    assert done.report["measured"]["shortened"] == {"from": 1_000_002, "to": 10}
    assert {"nan_loss@9/short", "nan_grad@9/short", "nan_loss@10/short", "nan_metric@19-/short"} < set(done.scenarios)
    assert {"modes-consistent", "checkpoint-kept"} < set(done.scenarios["clean/short"]["evidence"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("parts", "cause"), [({"begin": ""}, "left-in-eval"), ({"or_last": ""}, "leaking-tail")], ids=["mode", "tail"]
)
def test_a_mistake_at_the_end_of_an_epoch_is_a_warning(misstep, python, script, parts, cause):
    done, causes = run(misstep, python, script, **parts)
    assert causes == {cause}, done.out


@pytest.mark.full
def test_a_loop_that_counts_its_batches_from_elsewhere_is_given_no_tail(misstep, python, script):
    done, causes = run(misstep, python, script, or_last=" or i + 1 == 1_000_002")
    assert (causes, done.report["measured"]["shortened"]["to"]) == (set(), 8), done.out
    assert any(what.startswith("an epoch's tail of 2") for what in done.report["not_tested"])


@pytest.mark.full
def test_such_a_loop_is_run_further_to_reach_its_real_tail(misstep, python, script):
    body = LOOP.format(begin="model.train()", or_last=" or i < 0", held_out=8).replace("2_000_004", "9_004")
    done = misstep("test", "--case", "clean", "--", python, script(body))
    assert "leaking-tail" in {each["cause"] for each in done.report["findings"]}, done.out


@pytest.mark.full
def test_a_loop_that_cannot_be_shortened_keeps_its_verdict(misstep, python, script):
    done, _ = run(misstep, python, script, "--filter", "clean*", begin="assert epoch == 0 or i > 10**6", held_out=8)
    assert list(done.scenarios) == ["clean"]
    assert any("fails once its epochs are shortened" in what for what in done.report["not_tested"]), done.out
