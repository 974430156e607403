"""Whether given sizes follow a traced path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core import values
from ..core.frontend import late
from ..core.graph import Record, Storage
from ..core.operators import Returns
from ..symbolic import Condition, Substitution, Symbol
from ..symbolic.sizes import admits
from ..symbolic.substitution import satisfies

if TYPE_CHECKING:
    from .program import Program


def follow(program: Program, sizes: Mapping[str, int]) -> Condition | Symbol | None:
    """The first declaration or condition that the sizes break, or None.

    Conditions on values are passed over, unless those values follow from the sizes alone.
    """
    for name, value in sizes.items():
        if not admits(program.symbols[name], value):
            return program.symbols[name]
    known: dict[str, Any] = dict(sizes)
    at_sizes = Substitution(known)
    computed: dict[Any, Any] = {}
    for condition in program.conditions:
        is_known = True
        for unknown in condition.test.symbols:
            if unknown.name not in known:
                value = _from_sizes(program, unknown.name, known, computed)
                known.update({} if value is None else {unknown.name: value})
                is_known &= value is not None
        if is_known and not satisfies(at_sizes, condition.test):
            return condition
    return None


def binders(program: Program) -> dict[str, Record]:
    """The call that decides each value-dependent symbol."""
    if "binders" not in program.notes:
        program.notes["binders"] = {each.name: record for record in program.tape for each in record[0].binds}
    found: dict[str, Record] = program.notes["binders"]
    return found


def size_only_slice(program: Program, name: str) -> values.Slice | None:
    """The calls behind a number read from a tensor, if no input or weight has a part in it."""
    record = binders(program).get(name)
    if record is None or record[0].operator.returns is not Returns.NUMBER or not record[2][0].storage.known:
        return None
    found = values.slice_of([record[2][0].storage], record[3] + 1)
    examples = {each.value.storage for each in program.inputs}
    return None if examples.intersection(found.sources) else found


def _recipe(program: Program, name: str) -> tuple[values.Slice, set[str], Any] | None:
    """A number's slice, the sizes that it needs, and a key that repeats of the same computation share."""
    recipes = program.notes.setdefault("recipes", {})
    if name not in recipes:
        found = size_only_slice(program, name)
        recipes[name] = found and (found, found.symbol_names - {name}, _structure(found))
    return recipes[name]  # type: ignore[no-any-return]


def _structure(part: values.Slice) -> Any:
    numbers: dict[Storage, Any] = {each: each for each in part.sources}
    return tuple(
        (
            # A call that reads a number is never shared, since it binds a symbol of its own.
            node.call.operator if node.call.operator.name == "_local_scalar_dense" else node.call,
            *[(each.layout, numbers.setdefault(each.storage, len(numbers))) for each in (*node.inputs, *node.outputs)],
        )
        for node in part.nodes
    )


def _from_sizes(program: Program, name: str, known: Mapping[str, Any], computed: dict[Any, Any]) -> Any:
    recipe = _recipe(program, name)
    if recipe is None or not recipe[1] <= known.keys():
        return None
    found, _, key = recipe
    if key not in computed:
        arrays = late("metatensor.executors.on_demand:compute")(found, binders(program)[name][2], known)
        computed[key] = None if arrays is None else arrays[0].item() + 0
    return computed[key]
