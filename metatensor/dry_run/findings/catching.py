"""Whether the running code would go on after an exception, read from the `except` clauses around it."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType

from ...runtime.call_sites import FUNCTIONS, callee_name, is_in_try, model_frames, syntax_at
from ...runtime.frames import variables_of

_EXITS = (sys.exit, os._exit, os.abort)


def would_go_on_after(kind: type[Exception], frame: FrameType | None) -> bool:
    """Whether a clause of the script's or a library's would catch such an error here, and not just pass it on.

    One for all exceptions most often only reports them, so it counts where it shows a sign of trying again.
    """
    return any(
        is_in_try(caller.f_code, caller.f_lasti) and _Function(caller).goes_on_after(kind)
        for caller in model_frames(frame)
    )


class _Function:
    """One running function, with the syntax around its present instruction."""

    def __init__(self, frame: FrameType) -> None:
        syntax = syntax_at(frame)
        starts = [depth for depth, node in enumerate(syntax) if isinstance(node, FUNCTIONS)]
        self._syntax, self._name = syntax[max(starts, default=0) :], frame.f_code.co_name
        self._variables = {**frame.f_builtins, **frame.f_globals, **variables_of(frame)}

    def goes_on_after(self, kind: type[Exception]) -> bool:
        for depth, (statement, inner) in enumerate(zip(self._syntax, self._syntax[1:])):
            if not isinstance(statement, ast.Try) or inner not in statement.body:
                continue
            for handler in statement.handlers:
                matching = [named for named in self._classes(handler.type) if issubclass(kind, named)]
                if not matching:
                    continue
                is_for_all = all(issubclass(Exception, named) for named in matching)
                if not self._always_ends(handler.body) and (not is_for_all or self._may_retry(handler, depth)):
                    return True
                break
        return False

    def _classes(self, node: ast.expr | None) -> Iterator[type]:
        if node is None:
            yield BaseException
            return
        for part in node.elts if isinstance(node, ast.Tuple) else [node]:
            value = self._value_of(part)
            yield from (item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, type))

    def _value_of(self, node: ast.expr) -> object:
        """Return the value of a name or a dotted name, and None for any other expression."""
        if isinstance(node, ast.Attribute):
            return getattr(self._value_of(node.value), node.attr, None)
        return self._variables.get(node.id) if isinstance(node, ast.Name) else None

    def _always_ends(self, body: Sequence[ast.stmt]) -> bool:
        """Whether the statements raise or exit, whichever way they take."""
        for statement in body:
            match statement:
                case ast.Raise():
                    return True
                case ast.Expr(ast.Call(function)) if self._exits(self._value_of(function)):
                    return True
                case ast.If(_, then, otherwise) if self._always_ends(then) and self._always_ends(otherwise):
                    return True
            if any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(statement)):
                return False
        return False

    def _exits(self, function: object) -> bool:
        return any(function is known for known in (*_EXITS, self._variables.get("exit", sys.exit)))

    def _may_retry(self, handler: ast.ExceptHandler, depth: int) -> bool:
        """Whether the handler stands in a loop, looks at the error, makes another result, or repeats the call."""
        if any(isinstance(node, ast.For | ast.While) for node in self._syntax[:depth]):
            return True
        repeats = {self._name, callee_name(self._syntax[-1])} - {None}
        return any(
            isinstance(node, ast.If | ast.Return)
            or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
            or callee_name(node) in repeats
            for node in ast.walk(handler)
        )
