import textwrap

import pytest

PRELUDE = """\
import sys
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters())
def draw():
    return torch.randn(4, 8), torch.randint(4, (4,))
def finite():
    return all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
"""


@pytest.fixture
def script(misstep):
    """Writes train.py: a seeded model, its optimizer, `draw` and `finite`, and then `body`."""
    return lambda body: misstep.write("train.py", PRELUDE + textwrap.dedent(body))
