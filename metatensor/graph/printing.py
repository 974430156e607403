"""A graph as text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..core.operators import Returns
from ..core.tape import Node, Value
from ..core.trees import map_leaves
from .graph import Graph

# Comments line up after calls up to this long, so that one long call does not push them all off the screen.
_COMMENT_COLUMN = 88


class NodeList(list[Node]):
    """A list that prints one node on each line, as do its slices."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return NodeList(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return "\n".join(map(repr, self))


@dataclass(frozen=True)
class _Name:
    """Shows without quotes, inside a list of arguments too."""

    text: str

    def __repr__(self) -> str:
        return self.text


class _Names:
    """Inputs keep their names, and results are numbered. A tensor that is written in place keeps its name."""

    def __init__(self, graph: Graph) -> None:
        self._names = {(value.value.storage, value.value.layout): value.name for value in reversed(graph.inputs)}
        self._count = 0
        self._by_value = {given.value: given.name for given in graph.inputs}

    def define(self, value: Value) -> str:
        if value not in self._by_value:
            self._by_value[value] = f"%{self._count}"
            self._names.setdefault((value.storage, value.layout), self._by_value[value])
            self._count += 1
        return self._by_value[value]

    def of(self, value: Value) -> str:
        """A tensor from outside the trace, or in the result, may be an alias of the one that has the name."""
        name = self._by_value.get(value) or self._names.get((value.storage, value.layout))
        if name is not None:
            return name
        sharers = [name for other, name in self._by_value.items() if other.storage is value.storage]
        return sharers[-1] if sharers else repr(value)

    def show(self, argument: object) -> str:
        return repr(map_leaves(lambda leaf: _Name(self.of(leaf)) if isinstance(leaf, Value) else leaf, argument))


def _call_text(node: Node, names: _Names) -> str:
    arguments = [*map(names.show, node.args), *[f"{key}={names.show(arg)}" for key, arg in node.kwargs.items()]]
    call = f"{node.operator}({', '.join(arguments)})"
    if node.call.operator.returns is Returns.NUMBER and node.call.binds:
        return f"{node.call.binds[0].name} = {call}"
    results = ", ".join(f"{names.define(value)}: {value}" for value in node.outputs)
    return f"{results} = {call}" if results else call


def _return_text(graph: Graph, names: _Names) -> str:
    """Tensors in a dict or an object are shown with their paths in it."""
    results = [
        f"{path}={names.of(value)}" if path and not path.isdigit() else names.of(value)
        for path, value in graph.output_values.items()
    ]
    return f"return {', '.join(results)}".rstrip()


def _with_comments(rows: Iterable[tuple[str, object]]) -> list[str]:
    lines = [(code, str(comment or "")) for code, comment in rows]
    width = max((len(code) for code, comment in lines if comment and len(code) <= _COMMENT_COLUMN), default=0)
    return [f"  {code:{width}}  # {comment}" if comment else f"  {code}" for code, comment in lines]


def pretty(graph: Graph) -> str:
    """The inputs, what the path assumes, each operator with its shapes, module and line, and the result."""
    names = _Names(graph)
    user_inputs = graph.user_inputs
    rows: list[tuple[str, object]] = []
    rows += [
        (f"{given.role.value} {given.name}: {given.value}", "") for given in graph.inputs if given not in user_inputs
    ]
    rows += [(f"{condition.kind.value}: {condition.test}", condition.place) for condition in graph.conditions]
    rows += [(_call_text(node, names), node.place) for node in graph.nodes]
    rows.append((_return_text(graph, names), ""))
    signature = ", ".join(f"{given.name}: {given.value}" for given in user_inputs)
    return "\n".join([f"{graph.name}({signature}):", *_with_comments(rows)])
