"""Which parameters of a target need an input, and which items it reads of them."""

from __future__ import annotations

import ast
import inspect
import textwrap
import typing
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..analysis.check.annotated_arrays import is_array
from ..tracing.frontend import unmarked


class Missing(NamedTuple):
    """A parameter that needs a value, or an item of one, such as `batch.image`."""

    name: str
    annotation: Any = None
    is_positional: bool = False
    # What the function calls an item that it unpacks.
    alias: str = ""

    @property
    def word(self) -> str:
        """What the function calls it."""
        return (self.alias or self.name.rpartition(".")[2]).lower()

    @property
    def is_list(self) -> bool:
        return (typing.get_origin(self.annotation) or self.annotation) in (list, tuple, Sequence)


def missing_parameters(function: Callable[..., Any], given: Collection[str]) -> list[Missing]:
    """The parameters that need a value, with their annotations resolved. None do if jaxtyping describes them all."""
    own = unmarked(function)
    own = inspect.unwrap(getattr(own, "forward", own))
    try:
        parameters = [each for each in inspect.signature(own).parameters.values() if each.name not in given]
    except (TypeError, ValueError):
        return []
    with suppress(Exception):
        hints = typing.get_type_hints(own)
        parameters = [parameter.replace(annotation=hints.get(parameter.name)) for parameter in parameters]
    if any(is_array(parameter.annotation) for parameter in parameters):
        return []
    parameters = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    required = [each for each in parameters if each.default is each.empty and each.kind is not each.VAR_POSITIONAL]
    # A module that requires nothing, as with `input_ids=None`, still has its first parameter for its input.
    is_module = hasattr(unmarked(function), "forward") and not given
    takes_input = is_module and parameters and parameters[0].default in (None, inspect.Parameter.empty)
    missing, nodes = [], _source_nodes(own)
    for parameter in required or (parameters[:1] if takes_input else []):
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL)
        items = [] if is_positional else _items_read(nodes, parameter)
        missing += items or [Missing(parameter.name, parameter.annotation, is_positional)]
    return missing


def _source_nodes(function: Callable[..., Any]) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError):
        return []


def _items_read(nodes: Sequence[ast.AST], parameter: inspect.Parameter) -> list[Missing]:
    name = parameter.name
    # A tensor can be unpacked too, as that of a graph's edges is.
    is_tensor = getattr(parameter.annotation, "__name__", "") == "Tensor" or name.endswith("index")
    aliases = [] if is_tensor else _names_unpacked(nodes, name)
    unpacked = [Missing(f"{name}.{position}", alias=alias) for position, alias in enumerate(aliases)]
    return unpacked or [Missing(f"{name}.{key}") for key in _keys_read(nodes, name)]


def _names_unpacked(nodes: Sequence[ast.AST], parameter: str) -> list[str]:
    """`x` and `y`, if all that the source does with the parameter is `x, y = parameter`."""
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == parameter]
    if len(uses) != 1:
        return []
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(items)], value) if value is uses[0]:
                names = [item.id for item in items if isinstance(item, ast.Name)]
                return names if len(names) == len(items) else []
    return []


def _keys_read(nodes: Sequence[ast.AST], parameter: str) -> list[str]:
    """The keys that the source reads as `parameter["key"]`, unless it gives the parameter a new value."""
    read, written = {}, set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) if name == parameter:
                return []
            case ast.Subscript(ast.Name(name), ast.Constant(str(key)), context) if name == parameter:
                if isinstance(context, ast.Store):
                    written.add((node.lineno, key))
                elif key.isidentifier():
                    read[node.lineno, node.col_offset] = key
    # A key that an earlier line has written is no input.
    keys = [key for (line, _), key in sorted(read.items()) if not any(at < line and own == key for at, own in written)]
    return list(dict.fromkeys(keys))
