"""Losses of several terms, in chunks or with weights for each token, and loops over several loaders."""

import pytest

# Its argument defines `cost`, which gets the logits, the labels, the tokens' weights and the whole window's batches.
TOKENS = """
    F = nn.functional
    def each(logits, y): return F.cross_entropy(logits.transpose(1, 2), y, reduction="none")
    def tokens(batches): return sum((y != -100).sum() for _, y, _ in batches)
    exec(sys.argv[1])
    for _ in range(6):
        window = [(torch.randn(2, 12, 8), torch.randint(4, (2, 12)), torch.rand(2, 12) + 0.5) for _ in range(4)]
        for (x, y, w), length in zip(window, (3, 7, 9, 12)):
            y[:, length:], w[:, length:] = -100, 0
        for x, y, w in window:
            cost(model(x), y, w, window).backward()
        finite() and optimizer.step()
        optimizer.zero_grad()
"""
CHUNKS = """
def summed(logits, y):
    parts = zip(logits.chunk(3, 1), y.chunk(3, 1))
    return sum(F.cross_entropy(a.flatten(0, 1), b.flatten(), reduction="sum") for a, b in parts)
"""
BY_TOKEN = [length / 31 for length in (3, 7, 9, 12)]


@pytest.mark.parametrize(
    ("cost", "weights", "causes"),
    [
        ("each(o, y).sum() / tokens(all)", BY_TOKEN, set()),
        ("summed(o, y) / tokens(all)", BY_TOKEN, set()),
        ("summed(o, y) / (y != -100).sum() / 4", [0.25] * 4, {"mean-of-means"}),
        ("summed(o, y) / (y != -100).sum()", [1] * 4, {"mean-of-means", "summed-loss"}),
        ("(each(o, y) * w).sum() / sum(w.sum() for _, _, w in all)", None, set()),
        ("(each(o, y) * w).sum() / w.sum() / 4", [0.25] * 4, {"mean-of-means"}),
        ("1e-3 * F.mse_loss(o, 0 * o) / 4 + each(o, y).sum() / tokens(all)", BY_TOKEN, set()),
    ],
    ids=["sum", "chunks", "chunks-by-batch", "chunks-summed", "weighted", "weighted-by-batch", "side-loss-first"],
)
def test_each_batch_gets_its_true_weight(misstep, python, script, cost, weights, causes):
    done = misstep(
        "test", "--case", "clean", "--", python, script(TOKENS), f"{CHUNKS}cost = lambda o, y, w, all: {cost}"
    )
    assert (done.code, {finding["cause"] for finding in done.report["findings"]}) == (0, causes), done.out
    measured = [batch["weight"] for batch in done.only["windows"][0]["batches"]]
    assert measured == pytest.approx(weights, rel=1e-3) if weights else sum(measured) == pytest.approx(1, rel=1e-3)
    assert done.only["properties"]["accumulation-exact"] == "held"


def test_terms_in_a_vector_are_no_summed_loss(misstep, python, script):
    name = script("""
        for _ in range(12):
            x, y = draw()
            guess, parts = model(x), torch.zeros(2)
            parts[0], parts[1] = nn.functional.cross_entropy(guess, y), guess.square().mean()
            parts[1] *= 0.1
            parts.sum().backward()
            finite() and optimizer.step()
            optimizer.zero_grad()
    """)
    done = misstep("test", "--case", "clean", "--case", "nan_loss@3", "--", python, name)
    assert (done.code, done.report["findings"]) == (0, []), done.out
    assert done.scenarios["clean"]["windows"][0]["batches"][0]["weight"] == 1


@pytest.mark.any_torch
def test_two_terms_on_one_line_are_two_terms(misstep, python, script):
    name = script("""
        for i in range(24):
            guess = model(draw()[0])
            (((guess - 1).square().mean() + i / 24 * guess.abs().mean()) / 4).backward()
            if i % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    """)
    done = misstep("test", "--case", "clean", "--", python, name)
    assert (done.code, done.report["findings"]) == (0, []), done.out
    assert {batch["weight"] for window in done.only["windows"] for batch in window["batches"]} == {0.25}


@pytest.mark.any_torch
def test_the_precision_shows_through_activation_checkpointing(misstep, python, script):
    name = script("""
        from torch.utils.checkpoint import checkpoint
        for _ in range(4):
            with torch.autocast("cpu", torch.bfloat16):
                guess = checkpoint(model, draw()[0], use_reentrant=False)
            guess.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert misstep("test", "--case", "clean", "--", python, name).only["precision"] == "bf16"


LOADERS = """
    import itertools
    def loader(batches): return torch.utils.data.DataLoader(torch.randn(4 * batches, 8), 4)
    def endless(batches):
        while True:
            yield from batches
    def train(*inputs):
        sum(model(x).square().mean() for x in inputs).backward()
        optimizer.step()
        optimizer.zero_grad()
    main, short = loader(10), loader(3)
"""
EPOCHS = {
    "zipped": """
    for epoch in range(3):
        for pair in zip(main, endless(short)):
            train(*pair)
    """,
    "restarted-by-hand": """
    other = endless(short)
    for epoch in range(3):
        for x in main:
            train(x, next(other))
    """,
    "one-endless-loader": """
    stream, epoch = itertools.cycle(main), 0
    while True:
        for x in itertools.islice(stream, 10):
            train(x)
        if epoch == 2:
            break
        epoch += 1
    """,
    "counted-in-steps": """
    stream = endless(main)
    for step in range(30):
        for part in range(1):
            x = next(stream)
        train(x)
    """,
}


@pytest.mark.parametrize("style", EPOCHS)
def test_an_epoch_is_a_pass_over_the_main_data(misstep, python, script, style):
    done = misstep("test", "--case", "clean", "--", python, script(LOADERS + EPOCHS[style]))
    assert (done.code, done.report["measured"]["epoch"]) == (0, 10), done.out


def test_a_loop_over_the_parts_of_a_batch_makes_no_epochs(misstep, python, script):
    name = script("""
        for i in range(12):
            for x in torch.randn(2, 4, 8):
                loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert misstep("test", "--case", "clean", "--", python, name).report["measured"]["epoch"] is None


PHASES = """
    generator, critic = nn.Linear(3, 8), nn.Linear(8, 1)
    def critics_loss():
        fake = generator(torch.randn(4, 3)).detach()
        return nn.functional.softplus(critic(fake) - critic(draw()[0])).mean()
    def generators_loss():
        return nn.functional.softplus(-critic(generator(torch.randn(4, 3)))).mean()
    phases = [(critic, critics_loss), (generator, generators_loss)]
    optimizers = [torch.optim.Adam(net.parameters()) for net, _ in phases]
    for _ in range(8):
        for (net, loss), own in zip(phases, optimizers):
            own.zero_grad()
            for _ in range(int(sys.argv[1])):
                if sys.argv[2] == "clears":
                    own.zero_grad()
                (loss() / int(sys.argv[1])).backward()
            own.step()
"""


@pytest.mark.parametrize("counter", ["_", "step"])
@pytest.mark.parametrize(("passes", "inside", "causes"), [(1, "keeps", []), (2, "keeps", []), (2, "clears", ["lost"])])
def test_a_gan_whose_phases_share_one_backward_line(misstep, script, python, counter, passes, inside, causes):
    name = script(PHASES.replace("for _ in range(8)", f"for {counter} in range(8)"))
    done = misstep("test", "--case", "clean", "--", python, name, passes, inside)
    assert sorted({finding["cause"] for finding in done.only["findings"]}) == causes, done.out
