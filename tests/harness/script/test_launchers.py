"""Any launch is followed, by `test` and by `watch`."""

import shlex

import pytest

RANKS = """
    import os
    import torch.distributed as dist
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    # It seeds nothing else.
    import random
    for i in range(8):
        optimizer.zero_grad()
        x = draw()[0] * random.random() * (float("nan") if i == 5 and "NAN" in os.environ else 1)
        model(x).square().mean().backward()
        optimizer.step()
"""
HYDRA = """
import hydra, torch
@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    import os; torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), config.lr)
    for i in range(8):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 4) * (float("nan") if i == 5 and "NAN" in os.environ else 1)).square().mean()
        if config.crash and not loss.isfinite():
            {}["key"]
        loss.backward()
        optimizer.step()
main()
"""


def follows(misstep, command, ranks, **variables):
    cases = [word for case in ("nan_loss@2", "nan_grad@2", "inf_loss@3") for word in ("--case", case)]
    done = misstep("test", *cases, "--", *command, env=variables)
    assert (done.code, done.report["measured"]["ranks"]) == (1, ranks), done.out
    assert [case["status"] for case in done.scenarios.values()] == ["failed", "failed", "passed"], done.out
    assert len({case["windows"][0]["batches"][0]["loss"] for case in done.scenarios.values()}) == 1

    variables |= {"NAN": "1", "XDG_STATE_HOME": str(misstep.folder / "state")}
    watched = misstep("watch", "--out", "out", "--", *command, env=variables)
    assert "misstep replay" in watched.err, watched.err
    replayed = misstep("replay", "out", env=variables)
    assert (replayed.code, replayed.only["first_nonfinite"]["batch"]) == (1, 5), replayed.out


def test_a_shell_script_that_sets_the_paths(misstep, python, script):
    line = f"export PYTHONPATH=. LD_PRELOAD=libm.so.6; {shlex.join([python, script(RANKS)])}"
    follows(misstep, ["bash", "-c", line], 1)


@pytest.mark.full
def test_torchrun_in_a_shell_script(misstep, python, script):
    line = f"PYTHONPATH=. {python} -m torch.distributed.run --nproc_per_node 2 --master_port 29617 {script(RANKS)}"
    follows(misstep, ["bash", "-c", line], 2)


@pytest.mark.full
@pytest.mark.parametrize(("options", "ranks"), [([], 1), (["--multi_gpu", "--main_process_port", "29618"], 2)])
def test_accelerate_launch(misstep, frameworks_python, script, options, ranks):
    launcher = frameworks_python.with_name("accelerate")
    follows(misstep, [launcher, "launch", "--num_processes", ranks, *options, script(RANKS)], ranks)


@pytest.mark.full
def test_the_deepspeed_launcher(misstep, frameworks_python, script):
    folder = frameworks_python.parents[1] / "scalers"
    if not (folder / "deepspeed").exists():
        pytest.skip("DeepSpeed is not installed")
    command = [frameworks_python, folder / "bin/deepspeed", script(RANKS)]
    follows(misstep, command, 1, PYTHONPATH=str(folder), DS_ACCELERATOR="cpu")


@pytest.mark.full
def test_hydra(misstep, frameworks_python):
    misstep.write("config.yaml", "lr: 1\ncrash: false\nhydra: {job: {chdir: true}}\n")
    command = [frameworks_python, misstep.write("train.py", HYDRA), "lr=0.1"]
    done = misstep("test", "--case", "nan_loss@2", "--", *command, "crash=true")
    assert [(each["cause"], each["source"]) for each in done.report["findings"]] == [("crash", "train.py:12")], done.out
    assert not (misstep.folder / "outputs").exists()
    follows(misstep, command, 1)


def test_a_library_that_imports_pytorch_first_is_patched_once_it_is_whole(misstep, python, script):
    # A stand-in with the layout of the real one, whose `Accelerator` does not exist yet while it imports PyTorch.
    misstep.write("accelerate/__init__.py", "from .state import PartialState\n")
    misstep.write("accelerate/state.py", "import torch\nclass PartialState:\n    def __init__(self, cpu): pass\n")
    name = script(RANKS)
    check = "import accelerate\nassert hasattr(accelerate.PartialState.__init__, '__wrapped__')\n"
    misstep.write(name, check + (misstep.folder / name).read_text())
    assert misstep("test", "--case", "clean", "--", python, name).code == 0


@pytest.mark.any_torch
def test_torch_accelerator_is_redirected(misstep, python, script):
    name = script("""
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
        model.to(device)
        scaler = torch.amp.GradScaler(device.type, init_scale=256.0, enabled=device.type != "cpu")
        for _ in range(8):
            x, y = (each.to(device) for each in draw())
            with torch.autocast(device.type, torch.float16, enabled=device.type != "cpu"):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            torch.accelerator.synchronize()
    """)
    done = misstep("test", "--case", "grad_overflow@3", "--", python, name)
    assert (done.code, done.only["precision"], done.report["measured"]["scaler"]) == (0, "fp16", True), done.out
