"""Subscribes the recorder to the libraries that shard."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from misstep import sites
from misstep.attach import deepspeed, pytorch, sharding
from misstep.attach.points import Function, arguments_of
from misstep.probe import ending, losses
from misstep.probe.active import hook
from misstep.probe.run import Run
from misstep.probe.sharded import deepspeed as zero
from misstep.shards import pieces, registry


def give_up(layout: str) -> NoReturn:
    ending.give_up(f"the script uses {layout} (at {sites.here()}), which the probe cannot follow")


def install() -> None:
    registry.install(give_up)
    _follow_fsdp()
    _follow_pipelines()
    _follow_deepspeed()


def _follow_fsdp() -> None:
    @hook(*sharding.FSDP2_AROUND_FORWARD)
    def gather_or_free(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with run.aside():
            return original(*args, **kwargs)

    @hook(sharding.FSDP1_CLIP)
    def clip(run: Run, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        limit = float(arguments_of(original, (model, *args), kwargs).arguments["max_norm"])
        with run.aside():
            return run.steps.clip(lambda: original(model, *args, **kwargs), list(model.parameters()), limit, True)

    @hook(pytorch.DDP_INIT)
    def replicate(run: Run, original: Function, wrapper: Any, /, module: Any, *args: Any, **kwargs: Any) -> None:
        if any(map(pieces.is_distributed, module.parameters())) or any(
            hasattr(p, "_st_info") for p in module.parameters()
        ):
            give_up("DDP over tensor-parallel weights")
        original(wrapper, module, *args, **kwargs)


def _follow_pipelines() -> None:
    @hook(*sharding.SCHEDULE_STEP)
    def step(run: Run, original: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, schedule, *args, **kwargs)
        if not (schedule._has_backward and torch.is_grad_enabled()):
            return call()
        given = {key: value for key, value in kwargs.items() if key not in ("target", "losses")}
        return run.pipeline.step(call, losses.inputs_of(args, given))

    @hook(sharding.SCHEDULE_LOSS)
    def compute_loss(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        run.pipeline.loss_made(loss)
        return loss

    @hook(sharding.STAGE_FORWARD, *sharding.STAGE_BACKWARD)
    def run_part(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.operations.micro_batch_begins()
        return original(*args, **kwargs)

    @hook(*sharding.STAGE_BACKWARD)
    def backward(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if run.pipeline.current is None:
            return original(*args, **kwargs)
        with run.aside(), run.pipeline.current.running([]):
            return original(*args, **kwargs)


def _follow_deepspeed() -> None:
    @hook(deepspeed.ENGINE_INIT)
    def construct(run: Run, original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if registry.partitions_of(engine.optimizer) is not None and engine.fp16_enabled():
            scale = deepspeed.LossScale(engine.optimizer)
            run.recorder.scalers.built(scale)
            run.recorder.scalers.scales(scale)

    @hook(*deepspeed.ZERO_STEPS)
    def step(run: Run, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        partitions = registry.partitions_of(optimizer)
        if partitions is None:
            give_up("one of DeepSpeed's optimizers without its engine")
        with run.aside():
            return zero.step(run, partitions, functools.partial(original, optimizer, *args, **kwargs))
