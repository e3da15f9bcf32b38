"""One loop in each of PyTorch's layouts, sound and with each mistake that only sharding allows."""

import shutil
from pathlib import Path

import pytest
from marks import rows

# The ranks, the script's words, and the layout that misstep names.
SOUND = {
    "fsdp2": (2, "fsdp2", "FSDP2"),
    "fsdp2-fp16": (3, "fsdp2 fp16", "FSDP2"),
    "fsdp1-fp16": (2, "fsdp1 fp16", "FSDP1"),
    "fsdp1-original": (2, "fsdp1-original", "FSDP1"),
    "hsdp": (4, "hsdp", "HSDP"),
    "tensor": (2, "tensor", "tensor parallel"),
    "fsdp2-tensor": (4, "fsdp2-tensor", "tensor parallel"),
    "zero": (2, "zero", "ZeroRedundancyOptimizer"),
    "pipeline": (2, "pipeline", "pipeline of 2 stages"),
    "fsdp2-pipeline": (4, "pipeline", "pipeline of 2 stages"),
}
FAULTS = {"nan_loss", "inf_loss", "nan_grad", "inf_grad"}


@pytest.mark.parametrize("name", rows(SOUND, in_ci=["fsdp2"]))
def test_a_sound_loop_passes_and_makes_the_updates_of_one_process(misstep, python, found, name):
    ranks, words, layout = SOUND[name]
    done = misstep("test", "--ranks", ranks, "--against-ranks", 1, "--", python, "train.py", *words.split())
    assert (done.code, found(done)) == (0, set()), done.out
    assert layout in done.report["measured"]["layout"]
    assert {fault["kind"] for case in done.report["scenarios"] for fault in case["faults"]} >= FAULTS
    clean = done.report["scenarios"][0]
    assert not [each for each in clean["not_tested"] if "against" in each]
    for held in ("accumulation-exact", "batch-used-once", "ranks-agree", "no-deadlock", "parameters-learn"):
        assert clean["properties"][held] == "held", done.out


@pytest.mark.full
@pytest.mark.any_torch
def test_fsdp2_is_sound_on_gloo(misstep, python, found):
    done = misstep("test", "--ranks", 2, "--case", "clean", "--", python, "train.py", "fsdp2")
    assert (done.code, found(done), done.only["properties"]["accumulation-exact"]) == (0, set(), "held"), done.out


# The ranks, the script's words, the case, and what is found.
MISTAKES = {
    "shard-skipped": (2, "fsdp2 shard-skipped", "nan_grad@3/rank1", "error ranks-agree shard-skipped"),
    "clip-of-shard": (2, "fsdp2 clip-of-shard", "clean", "error ranks-agree clip-of-shard"),
    "depends-on-ranks": (2, "fsdp2 depends-on-ranks", "clean", "error ranks-agree depends-on-ranks"),
    "same-data": (2, "fsdp2 same-data", "clean", "ranks-distinct"),
    "copies-drift": (2, "tensor copies-drift", "clean", "error ranks-agree copies-drift"),
    "unguarded": (2, "fsdp2 unguarded", "nan_grad@3/rank1", "state-finite"),
    "scaler-of-shard": (2, "fsdp1 fp16 scaler-of-shard", "inf_grad@3/rank1", "error ranks-agree scaler-of-shard"),
    "clip-of-flat-shard": (2, "fsdp1 clip-of-shard", "clean", "error ranks-agree clip-of-shard"),
    "clip-of-columns": (2, "tensor clip-of-shard", "clean", "error ranks-agree clip-of-shard"),
    "clip-of-stage": (2, "pipeline clip-of-shard", "clean", "error ranks-agree clip-of-shard"),
    "same-data-in-a-mesh": (4, "fsdp2-tensor same-data", "clean", "ranks-distinct"),
}


@pytest.mark.parametrize("name", rows(MISTAKES, in_ci=["clip-of-shard"]))
def test_a_mistake_is_found(misstep, python, found, name):
    ranks, words, case, finding = MISTAKES[name]
    against = ("--against-ranks", 1) if name == "depends-on-ranks" else ()
    done = misstep("test", "--ranks", ranks, *against, "--case", case, "--", python, "train.py", *words.split())
    assert done.code in (0, 1) and any(finding in each for each in found(done)), done.out


TRACED = """
    import torch.distributed as dist
    from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline
    dist.init_process_group("gloo")
    rank, pipe = dist.get_rank(), pipeline(model, (torch.randn(2, 8),), split_spec={"2": SplitPoint.BEGINNING})
    schedule = ScheduleGPipe(pipe.build_stage(rank, torch.device("cpu")), 2, nn.CrossEntropyLoss())
    optimizer = torch.optim.AdamW(pipe.get_stage_module(rank).parameters())
    for _ in range(6):
        x, y = draw()
        schedule.step(target=y) if rank else schedule.step(x)
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.full
def test_a_pipeline_that_torch_export_has_cut_is_followed(misstep, python, script):
    done = misstep("test", "--ranks", 2, "--case", "clean", "--", python, script(TRACED))
    assert (done.code, done.only["properties"]["accumulation-exact"]) == (0, "held"), done.out


UNFOLLOWABLE = """
    import torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer
    dist.init_process_group("gloo")
    ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, overlap_with_ddp=True)
"""


def test_a_layout_that_cannot_be_followed_is_inconclusive(misstep, python, script):
    done = misstep("test", "--ranks", 2, "--", python, script(UNFOLLOWABLE))
    assert (done.code, done.only["status"]) == (3, "inconclusive")
    assert "overlap_with_ddp" in done.only["problems"][0] and "train.py:" in done.only["problems"][0]


@pytest.mark.full
def test_a_trace_sees_through_the_layouts(misstep, python):
    changed = misstep.folder / "changed"
    shutil.copytree(Path(__file__).with_name("programs"), changed)
    (changed / "model.py").write_text((changed / "model.py").read_text().replace(".tanh()", ".atan()"))
    commands = ["train.py ddp", *(f"changed/train.py {layout}" for layout in ("pipeline", "fsdp1", "fsdp2 fp16"))]
    files = [
        misstep.write(f"{index}.json", {"command": [str(python), *command.split()], "trainer": {"ranks": 2}})
        for index, command in enumerate(commands)
    ]
    done = misstep("compare", *files, "--trace")
    traces = [pair["trace"] for pair in done.report["comparisons"][0]["pairs"]]
    assert [(each.get("op"), each.get("module")) for each in traces] == [("aten::atan", "1")] * 3, done.out
