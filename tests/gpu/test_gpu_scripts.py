"""`misstep test` on scripts that train on a device."""

import sys
import textwrap

import pytest

PRELUDE = "import torch\nfrom careful import make_model, plain_loss, train\nfrom on_device import KIND, device, gpu\n"
NAN = {"kind": "nan_loss", "batch": 5}


@pytest.fixture
def script(misstep, script_device):
    """Writes train.py, and returns a scenario that runs it."""

    def write(body, **keys):
        return {"command": [sys.executable, misstep.write("train.py", PRELUDE + textwrap.dedent(body))], **keys}

    return write


def errors(entry):
    return [finding["message"] for finding in entry["findings"] if finding["severity"] == "error"]


def write_many(misstep, scenarios):
    return [misstep.write(f"suite/{index}.json", {**each, "directory": ".."}) for index, each in enumerate(scenarios)]


def test_a_sound_loop_in_fp16_passes_the_standard_cases_and_never_shares_the_device(misstep, script, script_device):
    alone = script("""
        import fcntl
        torch.manual_seed(0)
        model = make_model()
        fcntl.flock(all_memory := open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)
        train(model, fp16=True)""")
    done = misstep("test", "--case", "grad_overflow@5", "--case", "nan_loss@5", "--", *alone["command"])
    assert done.code == 0, done.out
    assert {(entry["device"], entry["precision"]) for entry in done.scenarios.values()} == {(script_device, "fp16")}
    done = misstep("run", "--jobs", 4, *write_many(misstep, [{**alone, "faults": [NAN]}] * 4))
    assert done.code == 0, done.out


def test_an_import_that_starts_the_device_costs_no_case(misstep, script, script_device):
    misstep.write("site-packages/eager.py", f"import torch\ntorch.zeros(1, device='{script_device}')")
    done = misstep.run(script("__import__('eager')\ntorch.manual_seed(0)\ntrain(make_model())", faults=[NAN]))
    assert done.code == 0, done.out
    assert done.only["faults"] == [{"kind": "nan_loss", "fired": 1}]


NOISY = {
    "has-a-deterministic-form": "inputs.index_add(0, torch.zeros(4, dtype=torch.long, device=device), inputs)",
    "has-none-and-makes-the-input": "inputs + pooling_gradient(inputs)",
    "has-none": "inputs * torch.nn.functional.adaptive_avg_pool2d(model[2].weight[None], (3, 3)).mean().exp()",
}


def resume_with_noise(misstep, script, operation, offset="0"):
    body = f"""
        import os
        def pooling_gradient(inputs):
            return torch.ops.aten._adaptive_avg_pool2d_backward(inputs[None, :3, :3].contiguous(), inputs[None])[0]
        offset = {offset}
        torch.manual_seed(0)
        loss_of = lambda model, inputs: plain_loss(model, offset + {NOISY[operation]})
        train(make_model(), loss_of, checkpoint="last.pt")"""
    return misstep.run(script(body, faults=[{"kind": "restart", "batch": 6}], resume=[]))


def test_noisy_data_does_not_hide_a_resume_on_other_data(misstep, script):
    done = resume_with_noise(misstep, script, "has-none-and-makes-the-input", 'float(os.path.exists("last.pt"))')
    assert (done.code, done.only["properties"]["resume-identical"]) == (1, "violated"), done.out


@pytest.mark.parametrize("operation", NOISY)
def test_noise_from_atomics_is_no_lost_state(misstep, script, operation):
    done = resume_with_noise(misstep, script, operation)
    assert (done.code, errors(done.only)) == (0, []), done.out
    assert done.only["properties"]["resume-identical"] == "held"
    if operation == "has-a-deterministic-form":
        assert [each["message"] for each in done.only["findings"] if each["property"] == "rerun-identical"] == []


def test_an_allocation_failure_in_backward_leaves_no_graph_fifty_times_running(misstep, script_device):
    scenarios = [
        {
            "command": [sys.executable, "oom_handler.py"],
            "faults": [{"kind": "alloc_failure", "phase": "backward", "batch": 2 + run % 5}],
        }
        for run in range(50)
    ]
    done = misstep("run", *write_many(misstep, scenarios))
    assert done.code == 0, done.out
    seen = [(entry["properties"]["memory-released"], entry["faults"][0]["fired"]) for entry in done.scenarios.values()]
    assert seen == [("held", 1)] * 50


def test_a_script_that_seeds_nothing_draws_the_same_on_the_device_in_every_run(misstep, script):
    scenario = script("train(make_model(), draws=True)")
    done = misstep("run", *write_many(misstep, [{**scenario, "batches": 16}, {**scenario, "batches": 16}]))
    first, second = (entry["fingerprint"] for entry in done.scenarios.values())
    assert first == second is not None


def test_tf32_does_not_blur_the_weights_of_batches(misstep, script):
    body = "torch.backends.cuda.matmul.allow_tf32 = True\ntorch.manual_seed(0)\ntrain(make_model(width=256))"
    done = misstep.run(script(body, trainer={"accumulation": 2}))
    assert (done.code, done.only["properties"]["accumulation-exact"]) == (0, "held"), done.out
    weights = [batch["weight"] for window in done.only["windows"] for batch in window["batches"]]
    assert weights == pytest.approx([0.5] * 16, abs=1e-5)


CAPTURES = """
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(4, 8, device=device)
    plain_loss(model, inputs).backward()
    optimizer.step()
    optimizer.zero_grad()
    with gpu.graph(captured := gpu.CUDAGraph()):
        plain_loss(model, inputs).backward()
        optimizer.step()
    captured.replay()
    print("replayed")"""


def test_a_cuda_graph_is_inconclusive_under_test_and_left_alone_under_watch(misstep, script):
    scenario = script(CAPTURES)
    done = misstep.run(scenario)
    assert (done.code, done.only["status"]) == (3, "inconclusive")
    assert "captures a CUDA graph (at careful.py" in done.only["problems"][0]
    watched = misstep("watch", "--out", "out", "--", *scenario["command"])
    assert (watched.code, watched.out) == (0, "replayed\n"), watched.err
    assert watched.err.count("is not watched") == 1
    assert "watching has stopped" not in watched.err


RANKS = """
    import os
    import torch.distributed as dist
    dist.init_process_group("gloo")
    own = torch.device("cpu")
    if gpu.is_available():
        gpu.set_device(own := torch.device(KIND, {index}))
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(own))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(8):
        optimizer.zero_grad()
        loss = plain_loss(model, torch.randn(4, 8).to(own))
        if loss.isfinite():
            loss.backward()  # waits
            optimizer.step()
        del loss"""


def test_more_ranks_than_gpus_train_on_the_cpu(misstep, script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    done = misstep.run(script(RANKS.format(index='int(os.environ["LOCAL_RANK"])'), trainer={"ranks": 2}))
    assert (done.code, done.only["device"]) == (0, "cpu"), done.out
    assert done.only["properties"]["ranks-agree"] == "held"


def test_a_deadlock_in_backward_has_its_line(misstep, script, script_device, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    done = misstep.run(script(RANKS.format(index=0), trainer={"ranks": 2}, faults=[{**NAN, "rank": 1}]))
    assert done.only["device"] == script_device, done.out
    (finding,) = (each for each in done.only["findings"] if each["property"] == "no-deadlock")
    file, line = finding["source"].split(":")
    assert (misstep.folder / file).read_text().splitlines()[int(line) - 1].endswith("# waits")
