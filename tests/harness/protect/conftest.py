import textwrap

import pytest

# Each line that reads `#NAME` takes the code that a test gives under that name. A NaN enters at the batches in `bad`.
CARELESS = """\
import math, os, sys
import torch
import torch.nn.functional as F
from torch import nn
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
bad, accumulation = (), 1
update = lambda: optimizer.step()
backward = lambda loss: loss.backward()
#setup
for batch in range(32):
    x, y = torch.randn(8, 6), torch.randint(3, (8,))
    if batch in bad and rank == ranks - 1:
        x[0, 0] = -1e30
    loss = F.cross_entropy(model(x), y) + 0 * torch.sqrt(x[0, 0] + 100 + 0 * next(model.parameters()).sum())
    backward(loss / accumulation)
    #backward
    if (batch + 1) % accumulation == 0:
        update()
        scheduler.step()
        optimizer.zero_grad()
        #step
#end
is_finite = all(each.isfinite().all() for each in model.state_dict().values())
print(f"ends {is_finite} {scheduler.last_epoch}", flush=True)
"""


@pytest.fixture
def careless(misstep):
    """Writes CARELESS with these parts."""

    def write(**parts):
        lines = []
        for line in CARELESS.splitlines():
            indent, mark, name = line.partition("#")
            lines.append(textwrap.indent(textwrap.dedent(parts.pop(name, "")), indent) if mark else line)
        assert not parts
        return misstep.write("train.py", "\n".join(lines))

    return write
