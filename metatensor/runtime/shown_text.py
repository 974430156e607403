"""Whether the text that the model is building is only shown to a person: printed, logged, warned of or raised.

Such text may hold a size's formula, and any other pins the size. A callee counts by what it is, never by its name.
Where the source or the callee is not at hand, the text counts as used.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import io
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from types import FrameType, FunctionType, MethodType

from .call_sites import FUNCTIONS, definition_at, model_frames, syntax_at
from .frames import variables_of
from .locations import frames_outward, is_own_file

# Each is a module and a path in it, and is looked up only if the program has imported that module.
_SHOWING_FUNCTIONS = (
    "builtins:print",
    "warnings:warn",
    "pprint:pprint",
    "pprint:pp",
    *[f"logging:{level}" for level in ("debug", "info", "warning", "error", "exception", "critical", "log")],
    *[f"absl.logging:{level}" for level in ("debug", "info", "warning", "error", "exception", "log")],
    "click:echo",
    "click:secho",
    "rich:print",
    "torch:_assert",
    "torch:_check",
)
# Their own methods show text. Those that the user's subclass adds are read like any function.
_SHOWING_CLASSES = (
    "logging:Logger",
    "logging:LoggerAdapter",
    "loguru._logger:Logger",
    "rich.console:Console",
    "tqdm.std:tqdm",
)
# These keep nothing of their arguments, so what matters is where their result goes.
_FORMATTERS = (
    *[
        f"builtins:{name}"
        for name in ("str", "repr", "format", "int", "float", "round", "tuple", "list", "dict", "map")
    ],
    "json:dumps",
    "pprint:pformat",
    "textwrap:dedent",
)
_BUILDS_TEXT = ast.JoinedStr | ast.FormattedValue | ast.BinOp | ast.Tuple | ast.List | ast.Dict | ast.Starred
# How many variables and functions a piece of text is followed through.
_MOST_HOPS = 4


def only_shows_text(frame: FrameType) -> bool:
    """Whether nothing that the model computes can depend on the text that a frame is building."""
    # As in the constructor of an exception.
    if any(isinstance(node, ast.Raise) for caller in islice(model_frames(frame), 3) for node in syntax_at(caller)):
        return True
    return _RunningScope(frame).shows(syntax_at(frame), _MOST_HOPS)


def is_inside_logging(frame: FrameType) -> bool:
    """Whether a frame works for a handler of `logging`, as a formatter does."""
    handle = getattr(_imported("logging:Handler.handle"), "__code__", None)
    return any(caller.f_code is handle for caller in frames_outward(frame))


class _Scope:
    """The variables of one function, by which its callees are identified."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        self._variables = variables

    def lookup(self, name: str) -> object:
        return self._variables.get(name)

    def shows_result(self, hops: int) -> bool:
        """Whether text that the function returns is only shown."""
        return False

    def shows(self, syntax: Sequence[ast.AST], hops: int) -> bool:
        """Whether the value of the last node of `syntax`, which runs from the outside in, is only shown."""
        inner = None
        for depth in reversed(range(len(syntax))):
            node = syntax[depth]
            if isinstance(node, ast.stmt):
                return self._statement_shows(node, inner, syntax[:depth], hops)
            if isinstance(node, ast.Call) and self._call_shows(node, inner, hops):
                return True
            if inner is not None and not self._passes_on(node, inner):
                return any(isinstance(outer, ast.Raise) for outer in syntax)
            inner = node
        return False

    def only_shows_variable(self, name: str, function: ast.AST, hops: int) -> bool:
        """Whether each use of a local variable shows it."""
        declared = [node.names for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal)]
        if not hops or any(name in names for names in declared):
            return False
        uses = [
            syntax
            for syntax in _paths_below([function])
            if isinstance(use := syntax[-1], ast.Name) and use.id == name and isinstance(use.ctx, ast.Load)
        ]
        # With no use to be seen, it may be read through `locals()`.
        return bool(uses) and all(self.shows(syntax, hops - 1) for syntax in uses)

    def _statement_shows(self, statement: ast.stmt, inner: ast.AST | None, outer: Sequence[ast.AST], hops: int) -> bool:
        function = next((node for node in reversed(outer) if isinstance(node, FUNCTIONS)), None)
        match statement:
            case ast.Raise():
                return True
            case ast.Assert(msg=message):
                return inner is message
            case ast.Return():
                return self.shows_result(hops)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name), op=ast.Add()):
                # `+=` on a list changes an object that others may hold.
                is_text = isinstance(statement, ast.Assign) or _is_text(statement.value)
                return is_text and function is not None and self.only_shows_variable(name, function, hops)
        return False

    def _passes_on(self, node: ast.AST, inner: ast.AST) -> bool:
        """Whether an expression does no more with its part `inner` than to build it into its own value."""
        match node:
            case ast.IfExp(test=test):
                return inner is not test
            case ast.ListComp(elt=element) | ast.GeneratorExp(elt=element):
                return inner is element
            case ast.Attribute(value=text) | ast.Call(func=ast.Attribute(value=text)) if _is_text(text):
                return True
            case ast.Call(func=callee):
                return _is_among(self._value_of(callee), _FORMATTERS)
        return isinstance(node, _BUILDS_TEXT)

    def _call_shows(self, call: ast.Call, argument: ast.AST | None, hops: int) -> bool:
        callee = self._value_of(call.func)
        if isinstance(callee, type):
            return issubclass(callee, BaseException)
        owner = self._value_of(call.func.value) if isinstance(call.func, ast.Attribute) else None
        if _is_among(callee, _SHOWING_FUNCTIONS):
            return all(_is_output(self._value_of(option.value)) for option in call.keywords if option.arg == "file")
        function = callee.__func__ if isinstance(callee, MethodType) else callee
        is_own = isinstance(function, FunctionType) and is_own_file(function.__code__.co_filename)
        if not is_own and callee is not None and (_is_output(owner) or _is_of_showing_class(owner)):
            return True
        return argument is not None and _shows_argument(callee, call, argument, hops)

    def _value_of(self, node: ast.AST) -> object:
        """Find what a chain of names refers to, without running any of the model's code. None if that is unknown."""
        match node:
            case ast.Name(id=name):
                return self.lookup(name)
            case ast.Attribute(value=value, attr=name) if (owner := self._value_of(value)) is not None:
                found = inspect.getattr_static(owner, name, None)
                is_method = isinstance(found, FunctionType) and inspect.getattr_static(type(owner), name, None) is found
                return MethodType(found, owner) if is_method else found
            case ast.Call(func=callee) if _is_among(self._value_of(callee), ["logging:getLogger"]):
                return _imported("logging:root")
        return None


class _RunningScope(_Scope):
    def __init__(self, frame: FrameType) -> None:
        super().__init__(ChainMap(frame.f_globals, frame.f_builtins))
        # A comprehension may have a frame of its own, which lacks the variables around it.
        while frame.f_code.co_name in ("<listcomp>", "<genexpr>") and frame.f_back is not None:
            frame = frame.f_back
        self._frame = frame

    @cached_property
    def _locals(self) -> Mapping[str, object]:
        return variables_of(self._frame)

    def lookup(self, name: str) -> object:
        code = self._frame.f_code
        is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return self._locals.get(name) if is_local else super().lookup(name)

    def shows_result(self, hops: int) -> bool:
        caller = self._frame.f_back
        return hops > 0 and caller is not None and _RunningScope(caller).shows(syntax_at(caller), hops - 1)


def _shows_argument(callee: object, call: ast.Call, argument: ast.AST, hops: int) -> bool:
    """Whether the callee is a Python function that only shows this argument, as a helper around `print` does."""
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    definition = definition_at(code.co_filename, code.co_firstlineno, code.co_name)
    if definition is None or any(isinstance(node, ast.Starred) for node in call.args if node is not argument):
        return False
    owner = [callee.__self__] if isinstance(callee, MethodType) else []
    options = {option.arg: option.value for option in call.keywords if option.arg is not None}
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind_partial(*owner, *call.args, **options).arguments
        variables = inspect.getclosurevars(function).nonlocals
    except (TypeError, ValueError):
        return False
    # The function's other variables are not known yet, and hide the globals of their names.
    unknown = dict.fromkeys([*code.co_varnames, *code.co_cellvars])
    names = ChainMap(dict(zip(bound, owner)), unknown, dict(variables), function.__globals__, vars(builtins))
    holders = [name for name, given in bound.items() if _holds(given, argument)]
    return bool(holders) and _Scope(names).only_shows_variable(holders[0], definition, hops)


def _holds(given: object, argument: ast.AST) -> bool:
    """Whether a parameter got this argument, perhaps among its `*args` or `**kwargs`."""
    parts = given.values() if type(given) is dict else given if type(given) is tuple else [given]
    return any(part is argument for part in parts)


def _paths_below(syntax: list[ast.AST]) -> Iterator[list[ast.AST]]:
    """Yield the syntax that leads to each expression and statement inside the last node."""
    waiting = list(ast.iter_child_nodes(syntax[-1]))
    for node in waiting:
        if isinstance(node, ast.expr | ast.stmt):
            yield [*syntax, node]
            yield from _paths_below([*syntax, node])
        else:
            waiting += ast.iter_child_nodes(node)


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _is_output(stream: object) -> bool:
    """Whether it is a standard stream, or a file that is open only for writing."""
    is_file = type(stream) is io.TextIOWrapper and not stream.closed and not stream.readable()
    return is_file or (stream is not None and (stream is sys.stdout or stream is sys.stderr))


def _is_of_showing_class(owner: object) -> bool:
    kind = owner if isinstance(owner, type) else type(owner)
    return any(_is_among(base, _SHOWING_CLASSES) for base in kind.__mro__)


def _is_among(item: object, references: Sequence[str]) -> bool:
    return item is not None and any(item is _imported(reference) for reference in references)


def _imported(reference: str) -> object:
    module, _, path = reference.partition(":")
    found: object = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    return found
