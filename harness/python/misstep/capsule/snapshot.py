"""Holds on to a script's data as it is now. This runs at every batch, so it copies containers and never a tensor."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch

from misstep.trace.places import is_plumbing

PLAIN = frozenset((bool, int, float, str, type(None)))
#: In place of what is not data, or too large to go through at every batch.
SKIPPED = object()

_FRAMEWORKS = frozenset(
    ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate", "deepspeed")
)
_MAX_DEPTH = 4
_MAX_MEMBERS = 64
_MAX_NUMBERS = 4096


class Fields(dict[str, Any]):
    """An object's attributes."""


class GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self.state = generator.get_state()


class Computed:
    """The value of a tensor that was part of a graph."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()


def _as_is(value: Any, depth: int, computed: bool) -> Any:
    return value


def _skip(value: Any, depth: int, computed: bool) -> Any:
    return SKIPPED


def _tensor(value: torch.Tensor, depth: int, computed: bool) -> Any:
    # Holding a graph would keep a skipped batch's activations alive.
    return value if value.grad_fn is None else Computed(value) if computed else SKIPPED


def _sequence(value: Any, depth: int, computed: bool) -> Any:
    if value and len(value) <= _MAX_NUMBERS and type(value[0]) in PLAIN and len(value) > 8:
        return list(value)
    if depth >= _MAX_DEPTH or len(value) > (_MAX_NUMBERS if computed else _MAX_MEMBERS):
        return SKIPPED
    return [snapshot(item, depth + 1, computed) for item in value]


def _mapping(value: Any, depth: int, computed: bool) -> Any:
    if depth >= _MAX_DEPTH or len(value) > _MAX_MEMBERS:
        return SKIPPED
    return {key: snapshot(item, depth + 1, computed) for key, item in value.items() if type(key) in PLAIN}


def _object(value: Any, depth: int, computed: bool) -> Any:
    attributes = _mapping(getattr(value, "__dict__", {}), depth + 1, computed)
    return SKIPPED if attributes is SKIPPED else Fields(attributes)


def _choose(kind: type) -> Callable[[Any, int, bool], Any]:
    package = str(kind.__module__).partition(".")[0]
    if kind in PLAIN or issubclass(kind, torch.nn.Module) or (package, kind.__name__) == ("numpy", "ndarray"):
        return _as_is
    if issubclass(kind, torch.Tensor):
        return _tensor
    if issubclass(kind, torch.Generator):
        return lambda value, depth, computed: GeneratorState(value)
    if package == "numpy":
        return (lambda value, depth, computed: value.item()) if issubclass(kind, sys.modules["numpy"].number) else _skip
    if issubclass(kind, (list, tuple)):
        return _sequence
    # Reading any other mapping may run the script's code, which could load a file or draw a random number.
    if issubclass(kind, dict):
        return lambda value, depth, computed: _mapping(dict.copy(value), depth, computed)
    if any(base.__name__ == "UserDict" for base in kind.__mro__):
        return lambda value, depth, computed: _mapping(value.data, depth, computed)
    if kind.__name__ in ("Namespace", "SimpleNamespace"):
        return _object
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    foreign = package in _FRAMEWORKS or (is_plumbing(file) if file else package != "__main__")
    return _skip if foreign or issubclass(kind, (type, torch.optim.Optimizer)) else _object


_handlers: dict[type, Callable[[Any, int, bool], Any]] = {}


def snapshot(value: Any, depth: int = 0, computed: bool = False) -> Any:
    """With `computed`, the values of tensors that are part of a graph are kept too."""
    kind = type(value)
    return (_handlers.get(kind) or _handlers.setdefault(kind, _choose(kind)))(value, depth, computed)


def snapshot_names(variables: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in variables.items():
        handler = _handlers.get(type(value)) or _handlers.setdefault(type(value), _choose(type(value)))
        if handler is not _skip and name[:2] != "__":
            kept[name] = handler(value, 0, False)
    return kept


def plain_fields(holder: Any) -> Fields:
    return Fields({name: value for name, value in vars(holder).items() if type(value) in PLAIN})


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ():
        yield from tensors_in(member)


def outline(value: Any, tensors: weakref.WeakValueDictionary[int, Any]) -> Any:
    """A snapshot that keeps nothing large alive. It tells later what has changed since. Tensors go to `tensors`."""
    if isinstance(value, dict):
        return {key: outline(item, tensors) for key, item in value.items()}
    if isinstance(value, list):
        return [outline(item, tensors) for item in value]
    if isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray":
        tensors[id(value)] = value
    return value if type(value) in PLAIN else SKIPPED


_is_script: dict[CodeType, bool] = {}


def script_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From `frame` outward, those that belong neither to Python, nor to PyTorch, nor to a training framework."""
    while frame is not None:
        ours = _is_script.get(frame.f_code)
        if ours is None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            ours = _is_script[frame.f_code] = package not in _FRAMEWORKS and not is_plumbing(frame.f_code.co_filename)
        if ours:
            yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this dictionary, which would keep a loss alive that the script has deleted.
    # The count is of the frame's reference, ours and the call's: any more, and the script holds `locals()` itself.
    if type(variables) is dict and frame.f_code.co_flags & 1 and sys.getrefcount(variables) <= 3:
        variables.clear()
    return copy


def scopes_of(frame: FrameType | None) -> Iterator[tuple[str, FrameType, bool]]:
    """The script's sets of variables, each with a name, its frame, and whether it is that frame's globals."""
    seen: set[str] = set()
    for script in script_frames(frame):
        file = script.f_code.co_filename.rpartition("/")[2]
        for name, is_global in ((f"{file}:{script.f_code.co_name}", False), (file, True)):
            if name not in seen and (is_global or script.f_code.co_name != "<module>"):
                seen.add(name)
                yield name, script, is_global
