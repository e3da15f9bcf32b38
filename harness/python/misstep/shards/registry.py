"""Notes what the script shards, and finds the weights behind its parameters. It keeps no model alive."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from misstep.attach import deepspeed, sharding
from misstep.attach.points import Function
from misstep.shards import fsdp1, pieces
from misstep.shards.deepspeed import Partitions, partition_of
from misstep.shards.fsdp2 import Fsdp2Weight
from misstep.shards.pieces import Piece, Ranks, Unfollowable
from misstep.shards.weight import Weight

_KEPT = "_misstep_shards"

_ordinals = itertools.count()
_fsdp2_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_fsdp1_units: weakref.WeakSet[Any] = weakref.WeakSet()
_engines: weakref.WeakSet[Partitions] = weakref.WeakSet()
_zero3_models: weakref.WeakSet[Any] = weakref.WeakSet()
_stages: weakref.WeakSet[Any] = weakref.WeakSet()
_listeners: list[Callable[[str], None]] = []


def install(on_unfollowable: Callable[[str], None]) -> None:
    """Before the script shards anything. The listener gets the name of a layout that cannot be followed."""
    _listeners.append(on_unfollowable)
    if len(_listeners) > 1:
        return
    sharding.FSDP2_GROUP_INIT.around(functools.partial(_construct, _take_fsdp2))
    sharding.FSDP1_INIT.around(functools.partial(_construct, _take_fsdp1))
    sharding.ZERO_INIT.around(functools.partial(_construct, _take_zero))
    sharding.STAGE_INIT.around(functools.partial(_construct, _stages.add))
    deepspeed.ENGINE_INIT.around(functools.partial(_construct, _take_engine))


def has_wrappers() -> bool:
    """Whether a library has taken over some model. Tensor parallelism shows only in the parameters."""
    return bool(_fsdp2_groups or _fsdp1_units or _engines or _stages)


def stages() -> list[Any]:
    """This rank's, of a pipeline."""
    return sorted(_stages, key=lambda stage: stage.stage_index)


def pipeline() -> Ranks:
    """The ranks that hold this one's other stages, and itself."""
    return pieces.ranks_of(stages()[0].group) if _stages else (pieces.own_rank(),)


def has_zero_engine() -> bool:
    return bool(_engines)


def split_parameters() -> dict[str, torch.Tensor]:
    """Those of FSDP2 and ZeRO 3, each under a key that is the same on every rank."""
    groups = list(_fsdp2_groups.items())
    found = {
        f"{key}.{index}": each.sharded_param for key, group in groups for index, each in enumerate(group.fsdp_params)
    }
    partitioned = (each for model in list(_zero3_models) for each in model.parameters() if hasattr(each, "ds_id"))
    return found | {f"zero.{each.ds_id}": each for each in partitioned}


def own_piece(parameter: torch.Tensor) -> Piece:
    """Of one of those."""
    return partition_of(parameter) if hasattr(parameter, "ds_id") else pieces.piece_of(parameter)


def layouts_of(parameters: Iterable[torch.Tensor]) -> list[str]:
    """In words. None if they are whole."""
    index = Index()
    names = {weight.layout or "" for each in parameters for weight in index.weights_of(index.behind(each))} - {""}
    words = sorted(name for name in names if not any(name in other != name for other in names))
    return [*(f"a pipeline of {stage.num_stages} stages" for stage in stages()[:1]), *words]


def partitions_of(optimizer: Any) -> Partitions | None:
    """For one of DeepSpeed's optimizers, or the one that it wraps."""
    return next(
        (each for each in _engines if optimizer is each.optimizer or optimizer is each.optimizer.optimizer), None
    )


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """As the script gave them, also once DeepSpeed has put its partitions in their place."""
    if _engines and (partitions := partitions_of(optimizer)):
        return [weight.parameter for weight in partitions.weights]
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_zero_redundancy(optimizer: Any) -> bool:
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


class Index:
    """Of the models as they are now. It takes a pass over all their parameters to make."""

    def __init__(self) -> None:
        self._weights: dict[int, list[Weight]] = {}
        self._behind: dict[int, torch.Tensor] = {}
        for group in _fsdp2_groups.values():
            for managed in group.fsdp_params:
                weight: Weight = Fsdp2Weight(group, managed)
                self._weights[id(weight.holder)] = [weight]
                if weight.leaf() is not None:
                    self._behind[id(weight.leaf())] = weight.holder
        for unit in _fsdp1_units:
            for weight in vars(unit)[_KEPT]:
                self._weights.setdefault(id(weight.holder), []).append(weight)
                self._behind.setdefault(id(weight.leaf()), weight.holder)
        for partitions in _engines:
            self._weights.update((id(each.parameter), [each]) for each in partitions.weights)

    def weights_of(self, parameter: torch.Tensor) -> list[Weight]:
        """Several for FSDP1's flat parameter."""
        return self._weights.get(id(parameter)) or [Weight(parameter)]

    def manages(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._weights or id(tensor) in self._behind or pieces.is_distributed(tensor)

    def behind(self, tensor: torch.Tensor) -> torch.Tensor:
        """The parameter for which a gathered copy stands in. Any other tensor itself."""
        return self._behind.get(id(tensor), tensor)


def _construct(take: Callable[[Any], None], original: Function, built: Any, /, *args: Any, **kwargs: Any) -> None:
    original(built, *args, **kwargs)
    try:
        take(built)
    except (Unfollowable, AttributeError) as error:
        unknown = f"a release of {type(built).__name__} that keeps its shards in another way ({error})"
        for listener in _listeners:
            listener(str(error) if isinstance(error, Unfollowable) else unknown)


def _take_fsdp2(group: Any) -> None:
    _fsdp2_groups[next(_ordinals)] = group


def _take_fsdp1(wrapper: Any) -> None:
    vars(wrapper)[_KEPT] = list(fsdp1.weights_in(wrapper))
    _fsdp1_units.add(wrapper)
    places = {id(module): index for index, module in enumerate(wrapper.modules())}
    for unit in wrapper.modules():
        for weight in vars(unit).get(_KEPT, ()):
            weight.order = places[id(weight.module)]


def _take_zero(optimizer: Any) -> None:
    if optimizer._overlap_with_ddp:
        raise Unfollowable("ZeroRedundancyOptimizer with `overlap_with_ddp`, which steps inside the backward pass")


def _take_engine(engine: Any) -> None:
    if engine.zero_optimization_stage() == 3:
        _zero3_models.add(engine.module)
    if engine.optimizer is None or type(engine.optimizer).__name__ == "DummyOptim":
        return
    if engine.pipeline_parallelism:
        raise Unfollowable("DeepSpeed's pipeline engine")
    if engine.optimizer is not engine.basic_optimizer:
        partitions = vars(engine)[_KEPT] = Partitions(engine)
        _engines.add(partitions)
