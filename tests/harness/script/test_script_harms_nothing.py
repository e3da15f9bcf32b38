"""A script under test leaves no trace, and computes what it would have alone."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.any_torch


def snapshot(folder):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_files_are_as_before_and_trackers_are_off(misstep, python, script):
    for name in ("out/epoch-0.pt", "out/last.pt", "out/logs/train.log", "out/old/notes.txt"):
        misstep.write(name, "precious")
    # A stand-in for the tracker, which fails the script if it would have been on.
    misstep.write("wandb.py", "import os\ndef init(mode):\n    assert mode == os.environ['WANDB_MODE'] == 'disabled'")
    name = script("""
        import logging, os, pathlib, shutil, wandb
        wandb.init(mode="online")
        logging.basicConfig(filename="out/logs/train.log", level=logging.INFO)
        shutil.rmtree("out/old")
        for epoch in range(4):
            for _ in range(4):
                x, y = draw()
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                finite() and optimizer.step()
            logging.info("epoch %d", epoch)
            torch.save(model.state_dict(), f"out/epoch-{epoch}.pt")
            shutil.copy(f"out/epoch-{epoch}.pt", "out/new.pt")
            os.replace("out/new.pt", "out/last.pt")
            model.load_state_dict(torch.load("out/last.pt"))
            for old in sorted(pathlib.Path("out").glob("epoch-*.pt"))[:-1]:
                old.unlink()
    """)
    before = snapshot(misstep.folder)
    done = misstep("test", "--", python, name)
    (misstep.folder / "report.json").unlink()
    assert done.code == 0, done.out
    assert done.scenarios["clean"]["checkpoints_saved"] == 4
    assert snapshot(misstep.folder) == before


def test_the_probed_weights_are_the_plain_ones_bit_for_bit(misstep, python, script):
    name = script("""
        import hashlib, random
        random.seed(1)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), layer, nn.Linear(16, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu")
        data = torch.utils.data.TensorDataset(torch.randn(40, 8), torch.randint(4, (40,)))
        for epoch in range(2):
            for i, (x, y) in enumerate(torch.utils.data.DataLoader(data, 4, shuffle=True)):
                with torch.autocast("cpu", dtype=torch.float16):
                    loss = nn.functional.cross_entropy(model(x * random.random()), y) / 2
                scaler.scale(loss).backward()
                if i % 2:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
        digest = hashlib.sha256(repr([t.tolist() for t in model.state_dict().values()]).encode()).hexdigest()
        print(digest)
        assert sys.argv[1:] in ([], [digest]), "the weights differ"
    """)
    plain = subprocess.run(
        [python, name], cwd=misstep.folder, capture_output=True, text=True, check=True
    ).stdout.strip()
    done = misstep.run({"command": [python, name, plain]})
    assert (done.code, done.only["outcome"], done.only["batches_run"]) == (0, "completed", 20), json.dumps(
        done.only["output"]
    )
