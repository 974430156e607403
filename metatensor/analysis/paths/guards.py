"""Whether given sizes meet a graph's guards: the declarations of its sizes, and the conditions that it assumed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...core.dataflow import Slice, slice_of
from ...core.operators import Returns
from ...core.tape import Node, Value
from ...executors.folding import CONSTANT_FOLDER
from ...graph.graph import Graph, cached_per_graph
from ...symbolic import Condition, Dim, Substitution, Symbol
from ...symbolic.sizes import admits
from ...symbolic.substitution import satisfies
from ...values.on_demand import only_mask

Number = int | float
_MOST_BYTES_FOR_A_SIZE = 8 << 20
MOST_ELEMENTS_LOG2 = 48


def broken_guard(graph: Graph, sizes: Mapping[str, int], most_bytes: int | None = None) -> Condition | Symbol | None:
    """The first declaration or condition that the sizes break, or None.

    Conditions on values are passed over, unless those values follow from the sizes alone and can be
    computed within `most_bytes`.
    """
    for name, size in sizes.items():
        if not admits(graph.symbols[name], size):
            return graph.symbols[name]
    return first_broken(graph, graph.conditions, sizes, most_bytes)


def has_huge_inputs(graph: Graph, sizes: Mapping[str, int]) -> bool:
    """Whether an input has more elements at these sizes than any machine holds."""
    at_sizes = Substitution(sizes)
    return any(at_sizes(given.value.layout.numel) > 2**MOST_ELEMENTS_LOG2 for given in graph.user_inputs)


def first_broken(
    graph: Graph, conditions: Iterable[Condition], sizes: Mapping[str, int], most_bytes: int | None = None
) -> Condition | None:
    """The first of the conditions that is false by the sizes and the values that follow from them, or None."""
    known: dict[str, Number] = dict(sizes)
    at_sizes = Substitution(known)
    folded: dict[Hashable, Any] = {}
    for condition in conditions:
        is_known = True
        for symbol in condition.test.symbols:
            if symbol.name in known:
                continue
            value = _value_from_sizes(graph, symbol.name, known, folded, most_bytes)
            if value is None:
                is_known = False
            else:
                known[symbol.name] = value
        if is_known and not satisfies(at_sizes, condition.test):
            return condition
    return None


def values_from_sizes(graph: Graph, names: Iterable[str], sizes: Mapping[str, int]) -> dict[str, int]:
    """Those of the named integers that follow from the sizes alone, such as the count of a constant mask."""
    folded: dict[Hashable, Any] = {}
    found = {name: _value_from_sizes(graph, name, sizes, folded, _MOST_BYTES_FOR_A_SIZE) for name in names}
    return {name: value for name, value in found.items() if isinstance(value, int)}


@dataclass(frozen=True)
class Recipe:
    """How a number or a size that values decide is computed from the free sizes alone."""

    part: Slice
    needed_sizes: set[str]
    # Shared by repeats of the same computation.
    key: Hashable


@cached_per_graph
def _recipes(graph: Graph) -> dict[str, Recipe | None]:
    return {}


def recipe_for(graph: Graph, name: str) -> Recipe | None:
    """None if an input or a weight has a part in the symbol's value."""
    recipes = _recipes(graph)
    if name not in recipes:
        recipes[name] = _find_recipe(graph, name)
    return recipes[name]


def _find_recipe(graph: Graph, name: str) -> Recipe | None:
    binder = graph.binders.get(name)
    if binder is None:
        return None
    deciding = _deciding_tensors(binder)
    if not all(value.storage.known for value in deciding):
        return None
    part = slice_of([value.storage for value in deciding], binder.serial + 1)
    if any(given.value.storage in part.sources for given in graph.user_inputs):
        return None
    bound = {symbol.name for node in part.nodes for symbol in node.call.binds}
    return Recipe(part, part.symbol_names - bound, (part.structure, *[value.layout for value in deciding]))


def _deciding_tensors(binder: Node) -> list[Value]:
    mask = only_mask(binder)
    return list(binder.outputs) if mask is None else [mask]


def _value_from_sizes(
    graph: Graph, name: str, known: Mapping[str, Number], folded: dict[Hashable, Any], most_bytes: int | None
) -> Number | None:
    recipe = recipe_for(graph, name)
    if recipe is None or not recipe.needed_sizes <= known.keys():
        return None
    binder = graph.binders[name]
    tensors = _deciding_tensors(binder)
    if recipe.key not in folded:
        folded[recipe.key] = CONSTANT_FOLDER.compute(recipe.part, tensors, known, most_bytes=most_bytes)
    arrays = folded[recipe.key]
    if arrays is None:
        return None
    if only_mask(binder) is not None:
        return int(arrays[0].sum())
    if binder.call.operator.returns is Returns.NUMBER:
        number: Number = arrays[0].item()
        return int(number) if isinstance(number, bool) else number
    axes = [axis for value, array in zip(tensors, arrays) for axis in zip(value.shape, array.shape)]
    return next((actual for size, actual in axes if isinstance(size, Dim) and size.name == name), None)
