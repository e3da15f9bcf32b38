"""Places in the script: where a call came from, and how two such places lie in its loops."""

from __future__ import annotations

import ast
import functools
import hashlib
import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

Stack = tuple[tuple[str, int], ...]  # Files and lines, outermost first.

_OURS = os.path.dirname(os.path.abspath(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_START = os.getcwd()
_COMMANDS = os.path.dirname(sys.executable)  # Where pip puts a package's commands.
_LOOPS = (ast.For, ast.While)


@functools.cache
def is_scaffolding(file: str) -> bool:
    """Frames that a forked run has and a fresh one has not."""
    return file.startswith((_OURS, "<frozen ", _STANDARD + "runpy.py"))


@functools.cache
def is_users(file: str) -> bool:
    is_pythons = file.startswith((_OURS, _STANDARD, "<frozen ")) or os.path.dirname(file) == _COMMANDS
    return not (is_pythons or _within_packages(file))


def _within_packages(file: str) -> str | None:
    parts = file.split(os.sep)
    folders = [index for index, part in enumerate(parts) if part in ("site-packages", "dist-packages")]
    return os.sep.join(parts[folders[-1] + 1 :]) if folders else None


def is_pytorchs(file: str) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and file.startswith(torch.__path__[0] + os.sep)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_scaffolding(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def current() -> Stack:
    return tuple([(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames()][::-1])


@functools.lru_cache(maxsize=4096)
def key(stack: Stack, operation: str = "") -> str:
    """Names a place alike in every run. The whole stack counts, so evaluation is not taken for training."""
    return hashlib.sha256(repr((stack, operation)).encode()).hexdigest()[:12]


def key_of_expression(stack: Stack, operation: str) -> str:
    """For the current stack. It also tells apart two expressions on one of the user's lines."""
    places = [_in_line(frame.f_code, frame.f_lasti) for frame in frames() if is_users(frame.f_code.co_filename)]
    return key(stack, f"{operation}{places}")


@functools.lru_cache(maxsize=4096)
def _in_line(code: CodeType, offset: int) -> object:
    # From 3.11 on, one call has several offsets, as the interpreter specialises it.
    if sys.version_info >= (3, 11):
        return next(itertools.islice(code.co_positions(), offset // 2, None))
    return offset


def lines_to_show(stack: Stack) -> Stack:
    """The user's innermost line, and then a library's if that goes on from there, PyTorch aside.

    If the whole program is installed, its innermost line stands for the user's.
    """
    users = [index for index, (file, _) in enumerate(stack) if is_users(file)]
    # Generated code, such as a dataclass's, has no line to look at.
    last = max([index for index in users if not stack[index][0].startswith("<")] or users, default=None)
    further = stack[0 if last is None else last :]
    installed = tuple(place for place in further if _within_packages(place[0]) and not is_pytorchs(place[0]))
    if last is None:
        return (installed or tuple(place for place in stack if not is_pytorchs(place[0])))[-1:]
    return (stack[last], *installed[-1:])


@functools.lru_cache(maxsize=4096)
def source(stack: Stack) -> str | None:
    """Such as `train.py:41`, or `train.py:41 (transformers/trainer.py:1975)`."""
    if not (lines := lines_to_show(stack)):
        return None
    (file, line), *library = lines
    relative = os.path.relpath(os.path.join(_START, file), _START)
    beside = "".join(f" ({_within_packages(path)}:{number})" for path, number in library)
    return f"{file if relative.startswith('..') else relative}:{line}{beside}"


def here() -> str | None:
    return source(current())


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    try:
        return ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError):
        return []


def _enclosing(file: str, line: int) -> list[tuple[ast.AST, list[ast.AST]]]:
    """The statements around a line, outermost first and within its function, each with the block that holds it."""
    path: list[tuple[ast.AST, list[ast.AST]]] = []
    blocks: list[list[ast.AST]] = [list(_statements(file))]
    while True:
        around = [
            (node, block)
            for block in blocks
            for node in block
            if getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)
        ]
        if not around:
            return path
        node = around[0][0]
        path = [] if isinstance(node, ast.FunctionDef) else [*path, around[0]]
        blocks = [getattr(node, name, []) for name in ("body", "orelse", "handlers", "finalbody")]


@functools.lru_cache(maxsize=4096)
def same_iteration(earlier: Stack, later: Stack) -> bool:
    """Whether the script can get from one place to the other with no loop going round, or being entered."""
    parting = next(((a, b) for a, b in zip(earlier, later) if a != b), None)
    if parting is None:
        return len(later) > len(earlier)
    (file, first), (other_file, second) = parting
    if file != other_file or first > second:
        return False
    before, after = _enclosing(file, first), _enclosing(file, second)
    shared = next((i for i, (a, b) in enumerate(zip(before, after)) if a[0] is not b[0]), min(len(before), len(after)))
    if any(isinstance(node, _LOOPS) for node, _ in after[shared:]):
        return False
    in_both = shared > 0 and len(before) > shared and len(after) > shared
    if in_both and isinstance(before[shared - 1][0], ast.If) and before[shared][1] is not after[shared][1]:
        return False
    leaves = (ast.Continue, ast.Break, ast.Return)
    return not any(isinstance(block[-1], leaves) for _, block in before[shared + 1 :])


def loops_around(*stacks: Stack) -> list[tuple[str, ast.For | ast.While]]:
    """The user's loops that hold all of these places, outermost first, each with its file."""
    first, *others = (
        [
            (file, node)
            for file, line in stack
            if is_users(file)
            for node, _ in _enclosing(file, line)
            if isinstance(node, _LOOPS)
        ]
        for stack in stacks
    )
    return [loop for loop in first if all(loop in other for other in others)]


def tests_within_loop(opener: Stack, place: Stack) -> list[ast.If]:
    """The user's `if`s around `place`, inside the innermost loop that also holds `opener`."""
    loops = loops_around(opener, place)
    around = [node for file, line in place if is_users(file) for node, _ in _enclosing(file, line)]
    return [node for node in around[around.index(loops[-1][1]) :] if isinstance(node, ast.If)] if loops else []
