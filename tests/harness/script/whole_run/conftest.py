import textwrap

import pytest

# Each line that reads `#NAME` takes the code that a test gives under that name.
LOOP = """\
import copy, math, os, random, sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import *
torch.manual_seed(0)
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
inputs = torch.randn(160, 8)
labels = inputs[:, :4].argmax(1)
held_out, held_labels = inputs[128:], labels[128:]
data = TensorDataset(inputs[:128], labels[:128])
loader = DataLoader(data, 16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
epochs, steps = 4, 0
make = lambda: torch.optim.Adam(model.parameters(), 0.01)
cost = lambda x, y: F.cross_entropy(model(x), y)
@torch.no_grad()
def evaluate():
    model.eval()
    loss = F.cross_entropy(model(held_out), held_labels).item()
    model.train()
    return loss
def save(name):
    torch.save(model.state_dict(), "part")
    os.replace("part", name)
#setup
if ranks > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = make()
#built
for epoch in range(epochs):
    #epoch
    for x, y in loader:
        model.zero_grad()
        optimizer.zero_grad()
        loss = cost(x, y)
        loss.backward()
        optimizer.step()
        steps += 1
        #step
    #end
"""


@pytest.fixture
def loop(misstep, python):
    """Tests LOOP with these parts."""

    def run(*options, **parts):
        lines = []
        for line in LOOP.splitlines():
            indent, mark, name = line.partition("#")
            lines.append(textwrap.indent(textwrap.dedent(parts.pop(name, "")), indent) if mark else line)
        assert not parts
        chooses = {"--case", "--filter"} & set(options)
        script = misstep.write("train.py", "\n".join(lines))
        done = misstep("test", *(() if chooses else ("--case", "clean")), *options, "--", python, script)
        assert done.code in (0, 1), done.out
        return done

    return run


@pytest.fixture
def check():
    """The run has exactly that finding under the property or, with None, the property has held and has no finding."""

    def check(done, name, finding):
        found = {f"{each['severity']} {each['cause']}" for each in done.report["findings"] if each["property"] == name}
        assert found == ({finding} if finding else set()), done.out
        assert finding or any(case["evidence"].get(name) for case in done.report["scenarios"]), done.out

    return check
