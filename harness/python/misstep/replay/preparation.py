"""Finds the operation that spoiled a batch before the model got it, as in `x = x / x.norm()`.

The capsule holds the script's variables as they were after such lines. So those lines run again, from the script's own
file, on those variables and on what the data loader gave. A value counts only if it is non-finite in the very elements
in which the model's input was, or a variable that the loss may use.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from misstep.attach.loop import Call
from misstep.capsule.snapshot import script_frames, snapshot_names, tensors_in
from misstep.trace import Tracer
from misstep.trace.values import MINUS, kinds_in

_BEGINS_ANEW = (ast.For, ast.While, ast.FunctionDef)
_ASSIGNS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


def _path_to(line: int, owner: ast.AST) -> tuple[ast.AST, list[ast.stmt]]:
    """The innermost loop or function around a line, and its statements up to the one on that line."""
    statements: list[ast.stmt] = []
    node = owner
    while True:
        blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
        found = [(b, i) for b in blocks for i, item in enumerate(b) if item.lineno <= line <= item.end_lineno]
        if not found:
            return owner, [*statements, node] if isinstance(node, ast.stmt) else statements
        block, index = found[0]
        if isinstance(node, _BEGINS_ANEW):
            owner, statements = node, []
        statements += block[:index]
        node = block[index]


def _assigned(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}


def _only_assigns(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.If, ast.With)):
        return all(map(_only_assigns, (*statement.body, *getattr(statement, "orelse", ()))))
    return isinstance(statement, _ASSIGNS)


def _values_on_the_way(frame: FrameType, fetched: Any, is_innermost: bool) -> Iterator[Any]:
    file = frame.f_code.co_filename
    owner, statements = _path_to(frame.f_lineno, ast.parse("".join(linecache.getlines(file))))
    if isinstance(owner, ast.Module) or not (is_innermost or isinstance(owner, (ast.For, ast.While))):
        # These lines set the run up, and prepare no batch.
        return
    saved = {**frame.f_globals, **frame.f_locals}
    variables = dict(saved)

    def run(statement: ast.stmt) -> None:
        with contextlib.suppress(Exception):
            exec(compile(ast.fix_missing_locations(ast.Module([statement], [])), file, "exec"), variables)

    steps = [statement for statement in statements[:-1] if _only_assigns(statement)]
    if isinstance(owner, ast.For) and fetched is not None:
        target = owner.target
        if "enumerate(" in ast.unparse(owner.iter) and isinstance(target, ast.Tuple):
            target = target.elts[-1]
        variables["_misstep_fetched"] = fetched
        steps.insert(0, ast.Assign([target], ast.Name("_misstep_fetched", ast.Load())))
    for index, step in enumerate(steps):
        run(step)
        for name in _assigned(step):
            yield variables.get(name)
            # What nothing assigns again has its true value in the capsule, though it was drawn at random.
            is_final = not any(name in _assigned(later) for later in steps[index + 1 :])
            if is_final and name in saved and not any(map(kinds_in, tensors_in(saved[name]))):
                variables[name] = saved[name]

    # Further out, an argument may be the very call that is running now.
    last = statements[-1:] if is_innermost else []
    calls = [node for statement in last for node in ast.walk(statement) if isinstance(node, ast.Call)]
    for call in reversed(calls):
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if not isinstance(argument, ast.Starred):
                run(ast.Assign([ast.Name("_misstep_value", ast.Store())], argument))
                yield variables.get("_misstep_value")


def remake_bad_input(call: Call, fetched: Any, tracer: Tracer) -> list[torch.Tensor]:
    """A list of the tensor that was made again, with the tracer's mark on it, or an empty one."""
    held = [snapshot_names(frame.f_locals) for _, frame in zip(range(2), script_frames(call.caller))]
    bad = [tensor for tensor in tensors_in([call.args, call.kwargs]) if kinds_in(tensor)]
    # Minus infinity alone may be a mask.
    bad = bad or [tensor for tensor in tensors_in(held) if kinds_in(tensor) & ~MINUS]
    patterns = [tensor.isfinite().flatten().cpu() for tensor in bad]
    for depth, frame in zip(range(2), script_frames(call.caller)):
        for value in _values_on_the_way(frame, fetched, depth == 0):
            for tensor in tensors_in(value):
                origin = tracer.origin_of(tensor)
                if origin is None or origin.inherited:
                    continue
                if any(torch.equal(tensor.isfinite().flatten().cpu(), pattern) for pattern in patterns):
                    tracer.first = origin
                    return [tensor]
    tracer.first = None
    return []
