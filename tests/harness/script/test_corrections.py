"""Where a finding points, and how the user corrects a wrong guess: `--loss`, `--local` and an `ignore` comment."""

import pytest

TWO_TERMS = """
    for _ in range(12):
        x, y = draw()
        guess = model(x)
        side = nn.functional.cross_entropy(guess, y)
        main = guess.square().mean()  # Tested.
        both = main + side  # Combined.
        if not main.isfinite():
            raise SystemExit("bad loss")
        both.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def line_of(misstep, name, words):
    lines = (misstep.folder / name).read_text().splitlines()
    return f"{name}:{next(number for number, line in enumerate(lines, 1) if words in line)}"


@pytest.mark.parametrize(("words", "outcome"), [("Tested.", "stopped"), ("Combined.", "completed")])
def test_faults_strike_the_loss_that_the_user_names(misstep, python, script, words, outcome):
    place = line_of(misstep, script(TWO_TERMS), words)
    done = misstep("test", "--case", "nan_loss@11", "--loss", place, "--", python, "train.py")
    assert f"loss: made at {place}" in done.report["loop"], done.out
    assert (done.only["outcome"], done.only["faults"][0]["fired"]) == (outcome, 1)
    assert f"--loss {place}" in done.only["replay"]


def test_a_line_without_a_loss_is_refused(misstep, python, script):
    done = misstep("test", "--loss", "train.py:2", "--", python, script(TWO_TERMS))
    assert done.code == 3 and "no loss is made at train.py:2" in done.out, done.out
    done = misstep("test", "--loss", "train.py", "--", python, "train.py")
    assert done.code == 2 and "expected FILE:LINE" in done.err


EXPERTS = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(1 + dist.get_rank())
    model.add_module("experts", nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(8):
        x, y = draw()
        nn.functional.cross_entropy(model(x), y).backward()
        for p in model[:3].parameters():
            if "drifts" not in sys.argv or p.dim() > 1:
                dist.all_reduce(p.grad)
                p.grad /= 2
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("options", "arguments", "code"),
    [
        ((), (), 1),
        (("--local", "experts.*"), (), 0),
        (("--local", "experts"), ("drifts",), 1),
        (("--local", "x*"), (), 3),
    ],
    ids=["undeclared", "declared", "another-drifts", "matches-nothing"],
)
def test_a_ranks_own_parameters_may_differ(misstep, python, script, options, arguments, code):
    done = misstep("test", "--ranks", 2, "--case", "clean", *options, "--", python, script(EXPERTS), *arguments)
    assert done.code == code, done.out
    assert ("error[ranks-agree]" in done.out, "no parameter has a name like" in done.out) == (code == 1, code == 3)


UNGUARDED = """
    for _ in range(12):
        x, y = draw()
        nn.functional.cross_entropy(model(x), y).backward()
        {above}
        optimizer.step()  {beside}
        optimizer.zero_grad()
"""
COMMENT = "# misstep: ignore[state-finite] a sweep, where a lost run is cheap"


@pytest.mark.parametrize("comment", [{"above": COMMENT, "beside": ""}, {"above": "", "beside": COMMENT}])
def test_a_comment_turns_a_finding_into_a_note(misstep, python, script, comment):
    name = script(UNGUARDED.format(**comment))
    done = misstep("test", "--strict", "--case", "nan_grad@3", "--history", "kept", "--", python, name)
    assert (done.code, done.only["findings"], done.only["properties"]["state-finite"]) == (0, [], "not_exercised")
    assert done.only["notes"][0].endswith("is ignored: a sweep, where a lost run is cheap")
    (misstep.folder / name).unlink()
    checked = misstep("check", done.only["history"])
    assert (checked.code, checked.only["notes"]) == (0, done.only["notes"])


@pytest.mark.parametrize(
    ("comment", "note"),
    [
        ("# misstep: ignore[state-finite]", "needs a property and a reason"),
        ("# misstep: ignore[state-finit] why", 'did you mean "state-finite"'),
        ("# misstep: ignore[recovers] why", ""),
    ],
)
def test_a_comment_that_does_not_apply_leaves_the_finding(misstep, python, script, comment, note):
    done = misstep("test", "--case", "nan_grad@3", "--", python, script(UNGUARDED.format(above="", beside=comment)))
    assert done.code == 1 and note in " ".join(done.only["notes"]), done.out


def test_a_finding_has_the_users_line_and_the_librarys(misstep, python, script):
    misstep.write(
        "site-packages/fit/__init__.py", "def step(loss, optimizer):\n    loss.backward()\n    optimizer.step()\n"
    )
    name = script("""
        import fit
        for _ in range(8):
            optimizer.zero_grad()
            fit.step(model(draw()[0]).square().mean(), optimizer)
    """)
    options = {"env": {"PYTHONPATH": str(misstep.folder / "site-packages")}}
    done = misstep("test", "--case", "nan_loss@3", "--", python, name, **options)
    (finding,) = done.report["findings"]
    assert (finding["source"], finding["library"]) == (line_of(misstep, name, "fit.step"), "fit/__init__.py:3")
    assert "library: fit/__init__.py:3" in done.out

    misstep.write("site-packages/installed.py", (misstep.folder / name).read_text())
    done = misstep("test", "--case", "nan_loss@3", "--", python, "-m", "installed", **options)
    assert done.report["findings"][0]["source"] == "site-packages/fit/__init__.py:3"


def test_a_vote_between_the_clip_and_the_step_leaves_the_limit_as_it_is(misstep, python, script):
    body = """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(torch.distributed.get_rank())
        for _ in range(8):
            x, y = draw()
            nn.functional.cross_entropy(model(x), y).backward()
            torch.distributed.all_reduce(nn.utils.clip_grad_norm_(model.parameters(), 0.25))
            optimizer.step()
            optimizer.zero_grad()
    """
    done = misstep(
        "test", "--ranks", 2, "--set", "trainer.clip_norm=0.25", "--case", "clean", "--", python, script(body)
    )
    assert done.code == 0 and "clipped to a norm of 0.25" in done.out, done.out
