"""`misstep replay` on causes that lie outside one batch's forward and backward pass, and on what `watch` lets go by."""

import textwrap

import pytest

PRELUDE = """\
import os, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""


@pytest.fixture
def watched(project):
    def run(body, *arguments):
        project.misstep.write("train.py", PRELUDE + textwrap.dedent(body))
        done = project.watch("train.py", *arguments)
        assert done.code == 0, done.err
        return done

    return run


def test_an_edit_of_the_gradient_is_named(project, watched):
    watched("""
        for step in range(12):
            optimizer.zero_grad()
            model(torch.randn(4, 8) * (step != 7)).square().mean().backward()
            for weight in model.parameters():
                weight.grad /= weight.grad.norm()  # Here.
            optimizer.step()
    """)
    result = project.replay()
    first = result.only["first_nonfinite"]
    assert (result.code, first["batch"], first["op"]) == (1, 7, "aten::div_"), result.out
    assert project.line(first["source"]).endswith("# Here.") and not result.report["diagnosis"]["diverged"]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
def test_the_guilty_sample_has_its_index_in_the_whole_data_set(project, watched, workers):
    watched(f"""
        rows = torch.rand(64, 8) + 1
        rows[41, 3] = -1
        part = torch.utils.data.Subset(torch.utils.data.TensorDataset(rows), range(10, 60))
        for (x,) in torch.utils.data.DataLoader(part, 4, shuffle=True, num_workers={workers}):
            optimizer.zero_grad()
            model(x.log()).square().mean().backward()
            optimizer.step()
    """)
    result = project.replay()
    assert (result.only["first_nonfinite"]["op"], result.report["diagnosis"]["data_indices"]) == ("aten::log", [41])
    assert "index 41" in result.out


def test_growth_over_many_steps_is_called_divergence(project, watched):
    watched("""
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 2.0)
        for step in range(200):
            optimizer.zero_grad()
            (model(torch.randn(32, 8)) - 1).square().mean().backward()
            optimizer.step()
    """)
    result = project.replay()
    assert result.code == 1 and result.report["diagnosis"]["diverged"] and "diverged" in result.out


def test_a_librarys_line_stands_beside_the_users(project, watched):
    project.misstep.write("site-packages/scores.py", "def spread(x):\n    return x.std(0)\n")
    watched("""
        sys.path.append("site-packages")
        import scores
        for size in (4, 4, 4, 1):
            optimizer.zero_grad()
            scores.spread(model(torch.randn(size, 8))).sum().backward()  # Here.
            optimizer.step()
    """)
    result = project.replay()
    (finding,) = result.only["findings"]
    assert result.only["first_nonfinite"]["op"] == "aten::std"
    assert project.line(finding["source"]).endswith("# Here.") and finding["library"] == "scores.py:2"


SCALED = """
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, growth_interval=4)
    for step in range(80):
        x = torch.randn(4, 8)
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        if step == 30 and "once" in sys.argv or step >= 60 and "lasting" in sys.argv:
            loss = loss + (loss - 9).sqrt()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def test_routine_overflows_get_no_capsule(project, watched):
    assert watched(SCALED).err == "" and not (project.folder / "out").exists()


def test_trouble_that_lasts_replaces_what_the_run_got_over(project, watched):
    assert "replaces" in watched(SCALED, "once", "lasting").err
    assert project.replay().only["first_nonfinite"]["batch"] >= 60


def test_the_watcher_keeps_no_more_as_the_run_goes_on(watched):
    done = watched("""
        import gc
        data = torch.utils.data.TensorDataset(torch.randn(1200, 8))
        for epoch in range(4):
            for (x,) in torch.utils.data.DataLoader(data, 2):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimizer.step()
                loss.item()
            gc.collect()
            print(len(gc.get_objects()))
    """)
    counts = list(map(int, done.out.split()))
    assert counts[3] - counts[1] < 100


def test_a_capsule_holds_no_secret_and_still_replays(project, watched):
    project.env["SERVICE_TOKEN"] = "s3cr3t-from-a-variable"
    watched(
        """
        import argparse
        settings = argparse.Namespace(api_key="s3cr3t" + "-of-an-object", words=sys.argv)
        def cost(x, settings, header):
            return model(x).abs().log().mean() if header else None
        for step in range(6):
            header = {"Authorization": f"Bearer {os.environ['SERVICE_TOKEN']} {step}", "password": f"s3cr3t-{step}"}
            optimizer.zero_grad()
            loss = cost(torch.randn(4, 8) / (step != 4) * 0, settings, header)
            loss.backward()
            optimizer.step()
        """,
        "--hf-token",
        "s3cr3t-argument",
    )
    result = project.replay("--html", "page.html")
    assert result.code == 1, result.out
    shared = [project.capsule, project.folder / "report.json", project.folder / "page.html"]
    assert [path.name for path in shared if b"s3cr3t" in path.read_bytes()] == []
