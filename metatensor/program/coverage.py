"""Whether given sizes follow a traced path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core import values
from ..core.frontend import late
from ..core.graph import Record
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
    for condition in program.conditions:
        for unknown in condition.test.symbols:
            if unknown.name not in known and (value := _from_sizes(program, unknown, known)) is not None:
                known[unknown.name] = value
        if all(each.name in known for each in condition.test.symbols) and not satisfies(at_sizes, condition.test):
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


def _from_sizes(program: Program, unknown: Symbol, known: Mapping[str, Any]) -> Any:
    found = size_only_slice(program, unknown.name)
    if found is None or not found.symbol_names - {unknown.name} <= known.keys():
        return None
    arrays = late("metatensor.executors.on_demand:compute")(found, binders(program)[unknown.name][2], known)
    return None if arrays is None else arrays[0].item() + 0
