"""Each fix that is written for a framework is applied as it is printed, and its finding goes."""

import re
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

SCRIPTS = Path(__file__).parents[1] / "script/frameworks"
FILES = {
    "lightning": "lightning",
    "transformers": "huggingface",
    "accelerate": "accelerate",
    "speechbrain": "speechbrain",
}


class Row(NamedTuple):
    """An edit is a text and what replaces it. There CODE is the fix's code, and «this» is in the fix's words."""

    causes: str
    arguments: str
    cases: str
    repair: list
    plant: list = ()
    ranks: int = 1


UNSEEDED = [("torch.manual_seed(0)", "")]
GUARD_FP32 = ("weights", "--epochs 8", "nan_loss@5 nan_grad@7 inf_grad@7 nan_grad@4-")
GUARD_FP16 = ("never-stops advances-on-skip", "--precision fp16 --epochs 12", "grad_overflow@7 nan_grad@4-")
BUFFERS = ("buffers", "--precision fp16 --batch-norm", "nan_activation@5")

IN_MODULE = [("    def validation_step", "    CODE\n\n    def validation_step")]
RETURN = "        return None if args.skip and not loss.isfinite() else loss"
CLIP_IN_HOOK = "def on_after_backward(self):\n        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)\n\n    "
COSINE = "torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)"
LIGHTNING = [
    Row(*GUARD_FP32, IN_MODULE),
    Row(*GUARD_FP16, IN_MODULE),
    Row(*BUFFERS, IN_MODULE),
    Row(
        "stops-alone", "--skip --batches 20", "nan_loss@7/rank1", [*IN_MODULE, (RETURN, "        return loss")], ranks=2
    ),
    Row("light-tail", "", "clean", [(RETURN, "        batch_idx = index\n        CODE\n        return loss")]),
    Row(
        "mean-of-means",
        "--tokens",
        "clean",
        [*IN_MODULE, (RETURN, "        count = (batch[1] != -100).sum()\n        return «self.weigh(loss, count)»")],
    ),
    Row(
        "clip-before-unscale",
        "--precision fp16",
        "clean",
        [(CLIP_IN_HOOK, ""), ("max_epochs", "«gradient_clip_val»=0.01, max_epochs")],
        [("def validation_step", CLIP_IN_HOOK + "def validation_step")],
    ),
    Row(
        "past-its-end",
        "--epochs 6",
        "clean",
        [("optimizer, 3)", "optimizer, «self.trainer.estimated_stepping_batches»)")],
        [("make_schedule(optimizer)", COSINE)],
    ),
    Row(
        "noise",
        "--dropout",
        "clean",
        [
            (
                "def validation_step",
                "def «on_train_start»(self, seed=0):\n"
                "        «torch.manual_seed(seed + self.global_rank)»\n\n    def validation_step",
            )
        ],
        ranks=2,
    ),
    Row(
        "unseeded",
        "",
        "clean",
        [("import lightning", "import lightning\nseed = 0\nlightning.«seed_everything(seed, workers=True)»")],
        UNSEEDED,
    ),
]

ON_TRAINER = [("trainer.train()", "import torch, transformers\nCODE\ntrainer.train()")]
SUMMED = 'loss_of(self.net(x), labels, reduction="sum") / num_items_in_batch'
FORWARD = "labels, num_items_in_batch=None"
TRANSFORMERS = [
    Row(*GUARD_FP32, ON_TRAINER),
    Row("never-stops", *GUARD_FP16[1:], ON_TRAINER),
    Row(*BUFFERS, ON_TRAINER),
    Row(
        "advances-on-skip",
        "--precision fp16",
        "grad_overflow@7",
        [("logging_steps", '«optim="adamw_torch"», logging_steps')],
    ),
    Row(
        "advances-on-skip",
        "",
        "nan_grad@7",
        [("trainer.add_callback(Clear())", ""), *ON_TRAINER],
        [
            (
                "trainer.train()",
                """
import transformers
class Clear(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if not all(p.grad.isfinite().all() for p in model.parameters()):
            model.zero_grad()
trainer.add_callback(Clear())
trainer.train()""",
            )
        ],
    ),
    Row(
        "mean-of-means",
        "--tokens",
        "clean",
        [
            ("x, labels)", "x, labels, «**kwargs»)"),
            ("(x), labels)", '(x), labels, reduction="sum") / «kwargs["num_items_in_batch"]»'),
        ],
        [("accepts_loss_kwargs = True", ""), (FORWARD, "labels"), (SUMMED, "loss_of(self.net(x), labels)")],
    ),
    Row(
        "summed-loss",
        "",
        "clean",
        [("trainer.train()", "«trainer.model_accepts_loss_kwargs = False»\ntrainer.train()")],
        [(SUMMED, "loss_of(self.net(x), labels)")],
    ),
    Row("noise", "--dropout", "clean", ON_TRAINER, ranks=2),
    Row(
        "unseeded",
        "",
        "clean",
        [("from common", "import transformers\nseed = 0\n«transformers.set_seed(seed)»\nfrom common")],
        UNSEEDED,
    ),
]

BEFORE_LOOP = "for _ in range(args.epochs):"
STEPS = "            optimizer.step()\n            schedule.step()\n            optimizer.zero_grad()"
BACKWARD = "            accelerator.backward(loss)"
GUARD = [
    (BEFORE_LOOP, "«bad_windows = 0»\nscheduler = schedule\n" + BEFORE_LOOP),
    (STEPS, "            CODE"),
    ("args.skip", "False"),
]
CLIP = "            if accelerator.sync_gradients: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n"
ACCELERATE = [
    Row(*GUARD_FP32, GUARD),
    Row(GUARD_FP16[0], GUARD_FP16[1] + " --fused", GUARD_FP16[2], GUARD),
    Row("parted", "--skip --batches 20", "nan_loss@7/rank1", GUARD, ranks=2),
    Row("deadlock", "--skip --batches 20 --accumulation 1", "nan_loss@7/rank1", GUARD, ranks=2),
    Row("carried-window", "--skip", "nan_loss@7", GUARD),
    Row(
        "every-batch",
        "",
        "clean",
        [
            (
                "schedule = make_schedule(optimizer.optimizer)",
                "schedule = «accelerator.prepare»(make_schedule(optimizer.optimizer))",
            )
        ],
        [(BEFORE_LOOP, "schedule = make_schedule(optimizer.optimizer)\n" + BEFORE_LOOP)],
    ),
    Row(
        "light-tail",
        "",
        "clean",
        [("x, y in loader", "«index», (x, y) in enumerate(loader)"), (BACKWARD, "            CODE\n" + BACKWARD)],
    ),
    Row(
        "mean-of-means",
        "--tokens",
        "clean",
        [
            (BEFORE_LOOP, "«units = 0.0»\n" + BEFORE_LOOP),
            (BACKWARD, "            count = (y != -100).sum()\n            CODE"),
        ],
    ),
    Row(
        "clip-before-unscale",
        "--precision fp16",
        "clean",
        [("torch.nn.utils.clip_grad_norm_", "«accelerator.clip_grad_norm_»")],
        [(STEPS, CLIP + STEPS)],
    ),
    Row(
        "noise",
        "--dropout",
        "clean",
        [
            (
                BEFORE_LOOP,
                "import accelerate\nseed = 0\n«accelerate.utils.set_seed(seed, device_specific=True)»\n" + BEFORE_LOOP,
            )
        ],
        ranks=2,
    ),
    Row(
        "unseeded",
        "",
        "clean",
        [("from common", "import accelerate\nseed = 0\n«accelerate.utils.set_seed(seed)»\nfrom common")],
        UNSEEDED,
    ),
]


def based_on(name):
    return [("class Tagger(", f"import os, torch\nCODE\n\nclass Tagger({name}, ")]


OBJECTIVE = "return loss_of(predictions, batch[1].to(self.device))"
SPEECHBRAIN = [
    Row(
        "weights",
        "--epochs 10",
        "nan_loss@5 nan_grad@7 inf_grad@7 nan_grad@4-",
        [*based_on("SkipBadWindows"), ("if should_step", "if should_step and not self.bad_windows")],
    ),
    Row(*GUARD_FP16, [*based_on("SkipBadWindows"), ("if should_step", "«if should_step and not self.bad_windows»")]),
    Row(*BUFFERS, based_on("KeepBuffers")),
    Row("every-batch", "", "clean", [("if True", "«if should_step»")], [("if should_step", "if True")]),
    Row(
        "dropped-tail",
        "",
        "clean",
        [
            ("options = ", "loader, batches = make_loader(), 8\noptions = "),
            ("), make_loader())", "), «speechbrain.dataio.dataloader.LoopedLoader(loader, batches)»)"),
        ],
    ),
    Row(
        "mean-of-means",
        "--tokens --batches 12",
        "clean",
        [
            *based_on("WeighByUnits"),
            (
                OBJECTIVE,
                f"loss, count = {OBJECTIVE[7:]}, (batch[1] != -100).sum()\n        return «self.weigh(loss, count)»",
            ),
        ],
    ),
    Row(
        "unseeded",
        "",
        "clean",
        [("from common", "seed = 0\n«speechbrain.utils.seed_everything(seed)»\nfrom common")],
        UNSEEDED,
    ),
]

ROWS = {"lightning": LIGHTNING, "transformers": TRANSFORMERS, "accelerate": ACCELERATE, "speechbrain": SPEECHBRAIN}


def edit(folder, edits, findings=()):
    for old, new in edits:
        for words in re.findall("«(.+?)»", new):
            assert any(words in finding["fix"] for finding in findings), words
        if "CODE" in new:
            (code,) = {finding["fix_code"] for finding in findings}
            new = re.sub("^( *)CODE", lambda line, code=code: textwrap.indent(code, line[1]), new, flags=re.MULTILINE)
        path = next(path for path in (folder / "train.py", folder / "common.py") if old in path.read_text())
        path.write_text(path.read_text().replace(old, re.sub("[«»]", "", new), 1))


@pytest.mark.full
@pytest.mark.parametrize(
    ("framework", "row"),
    [pytest.param(name, row, id=f"{name}-{row.causes.split()[0]}") for name, rows in ROWS.items() for row in rows],
)
def test_the_finding_goes_and_none_comes(misstep, frameworks_python, framework, row):
    def findings():
        options = ["--ranks", row.ranks] * (row.ranks > 1) + [f"--case={case}" for case in row.cases.split()]
        done = misstep("test", *options, "--", frameworks_python, "train.py", *row.arguments.split())
        assert done.code in (0, 1) and done.report["summary"]["inconclusive"] == 0, done.out
        return {finding["cause"]: finding for finding in done.report["findings"]}, done.out

    shutil.copy(SCRIPTS / "common.py", misstep.folder)
    shutil.copy(SCRIPTS / f"with_{FILES[framework]}.py", misstep.folder / "train.py")
    edit(misstep.folder, row.plant)
    (before, out), causes = findings(), set(row.causes.split())
    assert causes <= set(before), out
    edit(misstep.folder, row.repair, [before[cause] for cause in causes])
    after, out = findings()
    assert set(after) <= set(before) - causes, out


def test_every_fix_has_a_row(root):
    for framework, rows in ROWS.items():
        table = (root / f"harness/checker/fixes/{framework}.cpp").read_text()
        written = re.findall(r'Fix\{\s*"[^"]+",\s*"([^"]+)"', table)
        assert sorted(written) == sorted(cause for row in rows for cause in row.causes.split()), framework
