"""Which of a running function's variables can still affect what it does."""

from __future__ import annotations

import ast
import dis
import inspect
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from .call_sites import syntax_at
from .frames import variables_of

_READERS_OF_ALL = frozenset(["locals", "vars", "eval", "exec"])
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def live_variables(frame: FrameType) -> dict[str, object] | None:
    """Return the variables that the frame may still read, or from which it took what it holds without a name.

    None if it may hold a value that no variable shows, as `f(x)` is while `g` runs in `f(x) + g(x)`.
    """
    behind_operands = _names_behind_operands(syntax_at(frame))
    if behind_operands is None:
        return None
    code, variables = frame.f_code, variables_of(frame)
    if _READERS_OF_ALL.intersection(code.co_names):
        return variables
    live = {*_read_later(code)[frame.f_lasti], *behind_operands, *code.co_cellvars, *code.co_freevars}
    return {name: value for name, value in variables.items() if name in live}


def dead_variables(frame: FrameType) -> dict[str, object]:
    """Return the variables that the frame's code will not read again."""
    code = frame.f_code
    if _READERS_OF_ALL.intersection(code.co_names):
        return {}
    dead = set(code.co_varnames).difference(_read_later(code)[frame.f_lasti], code.co_cellvars)
    return {name: value for name, value in variables_of(frame).items() if name in dead}


def is_at_branch(frame: FrameType) -> bool:
    """Whether the frame is asking for the truth of a value, as in an `if`, and is not inside a call."""
    name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return "JUMP" in name or name == "TO_BOOL"


def feeds_an_iterator(frame: FrameType) -> bool:
    """Whether the frame is a generator, or works out what a `for` goes over. No variable shows an iterator's state."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_name != "<genexpr>":
        return True
    return any(isinstance(outer, ast.For) and inner is outer.iter for outer, inner in pairwise(syntax_at(frame)))


def _names_in(nodes: Iterable[ast.AST], use: type[ast.expr_context] = ast.expr_context) -> set[str]:
    return {
        part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, use)
    }


def _names_behind_operands(path: list[ast.AST]) -> set[str] | None:
    """The names in the loops around an instruction, and in what its statement has evaluated before it."""
    if not path:
        return None
    functions = [index for index, node in enumerate(path) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    path = path[max(functions, default=0) :]
    held: list[ast.AST] = []
    for outer, inner in pairwise(path):
        if isinstance(outer, _COMPREHENSIONS):
            return None
        if isinstance(outer, ast.For):
            if _names_in([outer.iter]) & _names_in([outer], ast.Store):
                return None
            held += outer.target, outer.iter
        elif isinstance(inner, ast.expr) and not isinstance(outer, ast.BoolOp | ast.IfExp | ast.Lambda):
            earlier = [node for node in ast.iter_child_nodes(outer) if _is_evaluated_before(node, inner, outer)]
            if any(isinstance(part, ast.Call | ast.IfExp | ast.BoolOp) for node in earlier for part in ast.walk(node)):
                return None
            held += earlier
    return _names_in(held)


def _is_evaluated_before(node: ast.AST, inner: ast.expr, outer: ast.AST) -> bool:
    if isinstance(outer, ast.Assign | ast.AnnAssign):
        return node is outer.value and node is not inner
    return isinstance(node, ast.expr | ast.keyword) and (node.end_lineno or 0, node.end_col_offset or 0) <= (
        inner.lineno,
        inner.col_offset,
    )


@lru_cache(256)
def _read_later(code: CodeType) -> dict[int, frozenset[str]]:
    """For each offset, the local variables that may be read from there on before they are assigned."""
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    ends = [*[step.offset for step in steps[1:]], len(code.co_code)]
    following = {}
    for step, end in zip(steps, ends):
        targets = [] if step.opname.startswith(_ENDS) else [end]
        targets += [step.argval] if step.opcode in dis.hasjrel else []
        handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        following[step.offset] = targets + [
            entry.target for entry in handlers if entry.start <= step.offset < entry.end
        ]
    live: dict[int, frozenset[str]] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for step in reversed(steps):
            names = frozenset().union(*[live.get(target, ()) for target in following[step.offset]])
            if step.opname == "STORE_FAST":
                names -= {step.argval}
            elif "LOAD_FAST" in step.opname:
                # From Python 3.13 on, one instruction may name two variables.
                names |= set(step.argval) if isinstance(step.argval, tuple) else {step.argval}
            has_changed |= names != live.get(step.offset)
            live[step.offset] = names
    # During a call, a frame's offset may lie in the instruction's cache.
    return {offset: live[step.offset] for step, end in zip(steps, ends) for offset in range(step.offset, end, 2)}
