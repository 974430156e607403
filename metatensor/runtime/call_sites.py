"""What the user's code does at the instruction that is running: is it in a `try` or a `while`?

The answers come from bytecode and source. Where the source is not at hand, they are the cautious ones.
"""

from __future__ import annotations

import ast
import dis
import linecache
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

from .locations import BOUNDARY, USER, classify

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def model_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames of the user's code from `frame` outward, as far as the function that is traced."""
    while frame is not None and (kind := classify(frame)) != BOUNDARY:
        if kind == USER:
            yield frame
        frame = frame.f_back


def is_in_try(code: CodeType, offset: int) -> bool:
    """Whether an `except` clause of this function would see what the instruction raises."""
    return bool(code.co_exceptiontable) and _is_in_try(code, offset)


@lru_cache(4096)
def _is_in_try(code: CodeType, offset: int) -> bool:
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    instructions = list(bytecode)
    # A `with` or a `finally` raises again, and then the entry that covers its own handler applies.
    for _ in entries:
        entry = next((row for row in entries if row.start <= offset < row.end), None)
        if entry is None:
            break
        handler = [step for step in instructions if step.offset >= entry.target]
        if handler[0].opname == "PUSH_EXC_INFO" and _is_except_clause(handler[1:]):
            return True
        offset = handler[0].offset
    return False


def _is_except_clause(handler: list[dis.Instruction]) -> bool:
    """Whether a handler is an `except`: a bare one drops the exception, and any other matches its classes."""
    if handler[0].opname == "POP_TOP":
        return True
    following = (step.opname for step in handler if not step.opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED")))
    return next(following) in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")


def instruction_key(code: CodeType, offset: int) -> Hashable:
    """Return a key that an instruction has in every trace. Its offset changes as code is specialized or rewritten."""
    return code.co_filename, span_of(code, offset)


@lru_cache(4096)
def span_of(code: CodeType, offset: int) -> tuple[int | None, ...]:
    """Return the first and last line, and the first and last column, of an instruction's source."""
    return next(islice(code.co_positions(), offset // 2, None), (None,) * 4)


def syntax_of_file(file: str) -> ast.Module | None:
    """Return the syntax of a file whose code runs, or None if it cannot be parsed. The tree is shared."""
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(32)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


@lru_cache(1024)
def _enclosing(code: CodeType, file: str, offset: int) -> list[ast.AST]:
    """Return the pieces of syntax around an instruction, from the outermost to the innermost.

    `file` is the code's own. It is part of the cache's key, because equal code objects may lie in different files.
    """
    tree = syntax_of_file(file)
    line, end_line, column, end_column = span_of(code, offset)
    if tree is None or line is None or end_line is None or column is None or end_column is None:
        return []
    return _path_to(tree, (line, column), (end_line, end_column))


def _path_to(node: ast.AST, start: tuple[int, int], end: tuple[int, int]) -> list[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.stmt):
            if inner := _path_to(child, start, end):
                return inner
        elif (child.lineno, child.col_offset) <= start and end <= (child.end_lineno or 0, child.end_col_offset or 0):
            return [child, *_path_to(child, start, end)]
    return []


def syntax_at(frame: FrameType) -> list[ast.AST]:
    """Return the pieces of syntax around the running instruction, from the outermost to the innermost."""
    return _enclosing(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def callee_name(node: ast.AST) -> str | None:
    """Return `linear` for the call `F.linear(x, w)`."""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", None) if isinstance(node, ast.Call) else None


def running_expression(frame: FrameType) -> ast.AST | None:
    """Return the innermost piece of syntax that a frame is evaluating."""
    return next(reversed(syntax_at(frame)), None)


def index_into_result(frame: FrameType, callee: str) -> int | None:
    """Return the 1 of `x.split(4)[1]`, if the frame is calling `callee` and at once indexes the result by a literal."""
    match syntax_at(frame)[-2:]:
        case [ast.Subscript(value=call, slice=index), running] if call is running and callee_name(call) == callee:
            text = ast.unparse(index)
            return int(text) if text.removeprefix("-").isdecimal() else None
    return None


def definition_at(file: str, line: int, name: str) -> ast.FunctionDef | None:
    """Return the source of the function that starts at this line. None for a lambda, or if Python kept no source."""
    tree = syntax_of_file(file)
    for node in () if tree is None else ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == line:
                return node
    return None


def is_only_exit_of_loop(frame: FrameType) -> bool:
    """Whether the frame is testing what alone ends a `while` loop: its condition, or the `if` of its only `break`."""
    enclosing = syntax_at(frame)
    loops = [node for node in enclosing if isinstance(node, (ast.While, ast.For, *FUNCTIONS))]
    if not loops or not isinstance(loop := loops[-1], ast.While):
        return False
    statement = next(node for node in reversed(enclosing) if isinstance(node, ast.stmt))
    exits = [node for node in ast.walk(loop) if isinstance(node, ast.Break | ast.Return | ast.Raise)]
    if not isinstance(statement, ast.While | ast.If) or isinstance(statement.test, ast.BoolOp):
        return False
    if statement is loop:
        return not exits
    return isinstance(loop.test, ast.Constant) and len(exits) == 1 and exits[0] in ast.walk(statement)
