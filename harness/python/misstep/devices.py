"""The GPUs, through `torch.cuda`, or through the module of the same names that an extension has added to PyTorch."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch


def _modules() -> dict[str, Any]:
    extension = torch._C._get_privateuse1_backend_name()
    module = vars(torch).get(extension)
    return {"cuda": torch.cuda, extension: module} if hasattr(module, "is_initialized") else {"cuda": torch.cuda}


def types() -> list[str]:
    return list(_modules())


def started() -> Any:
    """The module of the one that this process has started, if any. It could not be used after a fork."""
    return next((module for module in _modules().values() if module.is_initialized()), None)


def count(kind: str) -> int:
    """The true number, whatever the script is told. Asking starts nothing."""
    module = _modules().get(kind)
    return 0 if module is None else int(inspect.unwrap(module.device_count)())


def most() -> int:
    return max(map(count, types()))


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, so that reading a tensor is an error."""
    ask = getattr(started(), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def seed_all(seed: int) -> None:
    """The CPU's generator now, and a GPU's once it starts."""
    torch.default_generator.manual_seed(seed)
    for module in _modules().values():
        module.manual_seed_all(seed)


def random_states() -> list[torch.Tensor]:
    """Of every GPU, since a model need not lie on the current one. None until they have been started."""
    module = started()
    return [module.get_rng_state(index) for index in range(module.device_count())] if module else []


def set_random_states(states: list[torch.Tensor]) -> None:
    if module := started():
        for index, state in zip(range(module.device_count()), states):
            module.set_rng_state(state, index)


def prefer_deterministic_algorithms() -> None:
    """Two runs then differ only by the operations that have none."""
    torch._C._set_cudnn_benchmark(False)
    if not torch.are_deterministic_algorithms_enabled():
        # The public function imports the compiler.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        torch._C._set_deterministic_fill_uninitialized_memory(False)
        warnings.filterwarnings("ignore", message=r"(?s).*torch\.use_deterministic_algorithms\(True")
