"""What the probe measures for the checker, read from the histories that it leaves."""

import itertools
import json
import math
import os
import socket
import subprocess

import pytest

pytestmark = pytest.mark.any_torch


def of_type(events, kind):
    return [event for event in events if event.get("type") == kind]


def first_run(folder):
    (path,) = folder.rglob("*.jsonl")
    events = map(json.loads, path.read_text().splitlines())
    return list(itertools.takewhile(lambda event: event.get("type") != "run", events))


@pytest.fixture
def history(misstep, python):
    """The events of one case of `misstep test` on train.py."""

    def run(case, *options, command=(python, "train.py")):
        misstep("test", "--case", case, "--history", "kept", *options, "--", *command)
        return first_run(misstep.folder / "kept")

    return run


@pytest.fixture
def probe(tmp_path, root, build, python):
    """Runs train.py under a plan of the test's own, in the engine's place. Gives the run's folder and its events."""
    numbers = itertools.count()

    def run(*arguments, faults=(), trainer=None, **plan):
        folder = tmp_path / f"run{next(numbers)}"
        folder.mkdir()
        scenario = {"faults": [{"rank": [0], **fault} for fault in faults], "redirect": True, "trainer": trainer}
        (folder / "plan.json").write_text(json.dumps({"scenario": scenario, "batches": 512, **plan}))
        variables = {
            "PYTHONPATH": str(root / "harness/python/misstep/boot"),
            "MISSTEP_ENTRY": "misstep.probe",
            "MISSTEP_RUN": str(folder),
            "MISSTEP_SEED": "0",
            "MISSTEP_FOLD_LIBRARY": str(build / "lib/misstep/libmisstep-fold.so"),
        }
        with socket.socket(socket.AF_UNIX) as listener, pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)  # A socket's path must be short.
            listener.bind("events.socket")
            listener.listen()
            listener.settimeout(120)
            with subprocess.Popen([python, "train.py", *arguments], cwd=tmp_path, env=os.environ | variables):
                connection, _ = listener.accept()
                with connection, connection.makefile() as lines:
                    return str(folder), [json.loads(line) for line in lines]

    return run


def test_work_cuts_a_large_model_early_and_a_small_one_not_at_all(script, probe):
    script("""
        if "large" in sys.argv:
            model = nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 4))
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        while True:
            x, y = draw()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    """)
    limits = {"batches": 64, "work": 1, "least_batches": 8, "updates": 3, "a_later_key": 1}
    small, large = (probe(size, **limits)[1] for size in ("small", "large"))
    assert len(of_type(small, "batch")) == 64
    assert 8 <= len(of_type(large, "batch")) < 24
    assert small[-1]["cut"] and large[-1]["cut"]


def test_batches_losses_and_backward_passes_say_how_they_were_made(script, history):
    script("""
        from torch.utils.checkpoint import checkpoint
        model.insert(2, nn.Dropout())
        bends = [lambda x: (x + 1) / 4, torch.sqrt, lambda x: x / x.detach(), lambda x: x * model[0].bias[0]]
        for epoch in range(2):
            for index, (x, y) in enumerate(torch.utils.data.DataLoader([draw() for _ in range(4)], batch_size=None)):
                model.train(epoch == 0)
                output = model(x)
                if index >= 2:
                    output = checkpoint(torch.tanh, output, use_reentrant=index == 2)
                optimizer.zero_grad()
                bends[index](nn.functional.cross_entropy(output, y)).backward()
                optimizer.step()
    """)
    events = history("clean")
    batches, passes = of_type(events, "batch"), of_type(events, "backward")
    assert [batch["position"] for batch in batches] == [0, 1, 2, 3] * 2
    assert len({batch["random"] for batch in batches[:4]}) == 4
    assert len({batch["random"] for batch in batches[4:]}) == 1
    assert ["noise" in loss for loss in of_type(events, "loss")] == [True] * 4 + [False] * 4
    assert [each.get("linear") for each in passes] == [None, False, False, False] * 2
    assert [each.get("recomputed") for each in passes] == [None, None, True, True] * 2
    (start,) = of_type(events, "start")
    assert [start[key] for key in ("weight_decay", "beta1", "beta2", "eps")] == [0.01, 0.9, 0.999, 1e-8]
    assert "momentum" not in start


def test_each_new_scaler_is_followed_and_an_overflow_lasts_until_the_scale_falls(script, probe):
    script("""
        for initial in (1024.0, 64.0):
            scaler = torch.amp.GradScaler("cpu", init_scale=initial)
            for index in range(6):
                x, y = draw()
                with torch.autocast("cpu", torch.float16):
                    loss = nn.functional.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                if index % 3 == 2:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
    """)
    learned, _ = probe()
    overflow = {"kind": "grad_overflow", "batch": [6], "factor": None, "lasting": True}
    _, events = probe(faults=[overflow], learned=learned, scale_factor=0.25)
    assert [fault["batch"] for fault in of_type(events, "fault")] == [6, 7, 8]
    assert [batch["scale"] for batch in of_type(events, "batch")] == [256] * 6 + [16] * 3 + [8] * 3
    assert [window["state"]["scale"] for window in of_type(events, "window")] == [256, 256, 8, 8]
    gradients = of_type(events, "gradient")
    assert [(each["scaler"], each["scale"]) for each in gradients] == [(0, 256), (0, 256), (1, 16), (1, 8)]
    assert {each["scaler_made_at"] for each in gradients} == {"train.py:13"}


def test_a_resumed_run_starts_in_the_state_that_was_saved(script, probe):
    script("""
        del optimizer
        nets = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2)]
        optimizers = [torch.optim.Adam(net.parameters()) for net in nets]
        scalers = [torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2) for scale in (4.0, 64.0)]
        parts = [*nets, *optimizers, *scalers]
        if "resume" in sys.argv:
            nets[0](draw()[0])
            for part, state in zip(parts, torch.load("last.pt")):
                part.load_state_dict(state)
        for _ in range(4):
            with torch.no_grad():
                fake = nets[1](draw()[0])
            loss = nets[0](fake).square().mean()
            scalers[0].scale(loss).backward()
            other = nets[1](fake).abs().mean()
            scalers[1].scale(other).backward()
            for scaler, each in zip(scalers, optimizers):
                scaler.step(each)
                scaler.update()
                each.zero_grad()
        torch.save([part.state_dict() for part in parts], "last.pt")
    """)
    learned, saved = probe()
    _, resumed = probe("resume", learned=learned)
    last = [window["state"] for window in of_type(saved, "window")[-2:]]
    assert [state["scale"] for state in last] == [16, 256]
    assert [start["state"] for start in of_type(resumed, "start")] == last


def test_an_average_of_the_weights_is_found_in_any_form(script, probe):
    script("""
        import copy
        from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
        def in_place(net, kept):
            for average, weight in zip(kept.parameters(), net.parameters()):
                average.data.mul_(0.9).add_(0.1 * weight.data)
        def copied(net, kept):
            for average, weight in zip(kept.state_dict().values(), net.state_dict().values()):
                average.copy_(0.9 * average + 0.1 * weight)
        def rebound(net, kept):
            global distance
            for name, weight in net.named_parameters():
                kept[name] = 0.9 * kept[name] + 0.1 * weight.detach()
                distance = kept[name] - weight.detach()
        def averaged(net):
            return AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        forms = [
            (copy.deepcopy, in_place),
            (copy.deepcopy, copied),
            (lambda net: copy.deepcopy(net.state_dict()), rebound),
            (averaged, lambda net, kept: kept.update_parameters(net)),
        ]
        alive = []
        for make, update in forms:
            net = copy.deepcopy(model)
            kept, optimizer = make(net), torch.optim.Adam(net.parameters(), 0.1, weight_decay=0.1)
            alive.append(kept)
            for _ in range(5):
                x, y = draw()
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(x), y).backward()
                optimizer.step()
                update(net, kept)
    """)
    windows = of_type(probe(trainer={"ema": 0.9})[1], "window")
    for lane in range(4):
        states = [window["state"] for window in windows if window["lane"] == lane][1:]
        assert len(states) == 4
        for before, after in itertools.pairwise(states):
            pairs = zip(before["ema"]["sketch"], after["weights"]["sketch"], strict=True)
            expected = [0.9 * average + 0.1 * weight for average, weight in pairs]
            assert math.dist(after["ema"]["sketch"], expected) < 1e-5 * after["ema"]["norm"]
            assert after["ema"]["digest"] != before["ema"]["digest"]


def test_checkpoints_are_followed_through_renames_and_clean_up(script, history):
    script("""
        import os
        for step in range(6):
            x, y = draw()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            torch.save(model.state_dict(), "partial.pt")
            os.replace("partial.pt", f"{min(step, 4)}.pt")
            if 2 <= step <= 4:
                os.remove(f"{step - 2}.pt")
    """)
    saves = of_type(history("nan_loss@5"), "checkpoint")
    assert [save["kept"] for save in saves] == [1, 2, 2, 2, 2, 2]
    assert [save["replaces"] for save in saves] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("reaction", "ending"),
    [
        ("torch.distributions.Categorical(logits=output, validate_args=True)", "stopped"),
        ("torch.multinomial(output.softmax(1), 1)", "stopped"),
        ("raise SystemExit(1)", "stopped"),
        ("sys.exit(0)", "completed"),
        ("loss.backward()", "crashed"),
    ],
)
def test_the_end_of_a_fresh_process_is_read_from_evidence(script, probe, reaction, ending):
    script(f"""
        output = model(draw()[0]) * float("nan")
        loss = output.mean()
        loss.backward()
        try:
            sys.exit(2)
        except SystemExit:
            pass
        {reaction}
    """)
    assert probe()[1][-1]["ending"] == ending


@pytest.mark.full
def test_a_rank_that_exits_under_a_real_torchrun_has_stopped_and_its_peer_has_not_failed(script, history, python):
    script("""
        torch.distributed.init_process_group("gloo")
        net = nn.parallel.DistributedDataParallel(model)
        for step in range(8):
            x, y = draw()
            loss = nn.functional.cross_entropy(net(x), y)
            if not loss.isfinite():
                sys.exit(1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """)
    launch = f"{python} -m torch.distributed.run --nproc_per_node 2 --standalone --local_addr 127.0.0.1 train.py; exit"
    ends = of_type(history("nan_loss@2/rank1", command=("bash", "-c", launch)), "end")
    assert {end["rank"]: end["ending"] for end in ends if end["ending"] != "blocked"} == {1: "stopped"}


SAVES_A_PARAMETER = """
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, None, weight)
            return x @ weight.T
        @staticmethod
        def backward(context, gradient):
            x, _, weight = context.saved_tensors
            assert weight is model[2].weight and weight.owner == "a library"
            return gradient @ weight, gradient.T @ x
    model[2].weight.owner = "a library"
    for _ in range(4):
        x, y = draw()
        nn.functional.cross_entropy(Product.apply(model[0](x), model[2].weight) + model[2].bias, y).backward()
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.any_torch
def test_a_custom_function_gets_back_the_very_parameter_that_it_saved(misstep, script, python):
    done = misstep("test", "--case", "clean", "--", python, script(SAVES_A_PARAMETER))
    assert (done.code, done.only["outcome"]) == (0, "completed"), done.out
