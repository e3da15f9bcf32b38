"""`misstep watch` and `misstep replay` on scripts that train on a device."""

import sys

RANDOM_NAN = """
import contextlib, os, sys
import torch
from on_device import KIND, gpu

with contextlib.suppress(ChildProcessError):
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    sys.exit("an earlier start has left its workers")

class Network(torch.nn.Linear):
    def forward(self, inputs):
        kept = torch.rand(len(inputs), 1, device=inputs.device) > 0.004
        return super().forward(inputs) + kept.float().log()  # the culprit

last = torch.device(KIND, gpu.device_count() - 1)
torch.manual_seed(0)
model = Network(4, 1).to(last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for inputs in torch.utils.data.DataLoader(torch.randn(4000, 4), batch_size=2, num_workers=1):
    loss = model(inputs.to(last)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if not loss.isfinite():
        break
"""


def watch_and_replay(misstep, script):
    """The report, and the line that it blames."""
    watched = misstep("watch", "--out", "out", "--", sys.executable, script)
    assert watched.code == 0, watched.err
    (capsule,) = (misstep.folder / "out").iterdir()
    done = misstep("replay", capsule)
    assert done.code == 1, done.out + done.err
    file, line = done.only["first_nonfinite"]["source"].split(":")
    return done, (misstep.folder / file).read_text().splitlines()[int(line) - 1]


def test_a_nan_behind_checkpointed_blocks_is_replayed_to_its_true_line(misstep, script_device):
    done, line = watch_and_replay(misstep, "checkpointed_nan.py")
    assert line.endswith("# the culprit")
    assert done.only["first_nonfinite"]["op"] == "aten::div in SqrtBackward0"


def test_a_draw_on_another_gpu_than_the_current_comes_back_and_no_trial_leaves_workers(misstep, script_device):
    done, line = watch_and_replay(misstep, misstep.write("train.py", RANDOM_NAN))
    assert line.endswith("# the culprit")
    assert done.only["first_nonfinite"]["batch"] > 0
    assert done.report["diagnosis"]["survives"] == {"fp32": False, "bf16": False}
