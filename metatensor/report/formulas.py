"""A peak's formula as people read it: whole if it is short, and with the sizes for which it holds."""

from __future__ import annotations

from collections.abc import Mapping

from ..analysis.check.constraints import Constraint, Failure, joined, simplified
from ..analysis.memory.estimate import PathMemory
from ..analysis.paths.index_checks import size_guards
from ..api.memory import devices_text, formula_of
from ..graph.graph import Graph
from ..symbolic import Substitution
from ..symbolic.sizes import terms_of
from ..symbolic.space import SizeSpace
from ..symbolic.substitution import symbols_of

_MAX_FORMULA = 240
_SECONDS_TO_SIMPLIFY = 2
# What a size that is not set counts as, when the case that decides is picked.
_LARGE = 1024


def formula_lines(path: PathMemory, sizes: Mapping[str, int]) -> list[str]:
    """Format the peak's formula and the conditions of its path. `sizes` are those that the user asked about."""
    lines = [f"peak bytes on {devices_text(path)}: {summarised(path, sizes, {})}"]
    if conditions := conditions_of(path.graph):
        where = joined(conditions)
        lines.append(f"  where {where}" if len(where) <= 2 * _MAX_FORMULA else "  where --json's conditions hold")
    return lines


def summarised(path: PathMemory, sizes: Mapping[str, int], put_in: Mapping[str, int]) -> str:
    """The formula with the sizes `put_in`; or the case of it that decides at `sizes`; or else what it depends on."""
    whole = formula_of(path, put_in)
    if len(whole) <= _MAX_FORMULA:
        return whole
    cases = list(dict.fromkeys(map(Substitution(put_in), path.short_cases)))
    deciding = max(cases, key=Substitution(dict.fromkeys(path.graph.symbols, _LARGE) | dict(sizes)))
    if len(cases) > 1 and len(str(deciding)) <= _MAX_FORMULA:
        at = "these" if sizes.keys() >= set(path.graph.size_names) else "large"
        return f"{deciding}\n  at {at} sizes; that is one of {len(cases)} cases, and --json has them all"
    names = sorted({symbol.name for case in cases for symbol in symbols_of(case)})
    terms = sum(len(list(terms_of(case))) for case in cases)
    return f"a formula of {terms} terms in {joined(names)}; --json has it whole"


def conditions_of(graph: Graph) -> list[str]:
    """The simplified conditions under which sizes take the graph's path, as text."""
    tests = dict.fromkeys(guard.test for guard in size_guards(graph))
    constraints = [Constraint(test, None, "") for test in tests]
    # Two without cases read well as they are, which spares the solver.
    if len(constraints) > 2 or (len(constraints) == 2 and any(" or " in needed.text for needed in constraints)):
        space = SizeSpace(graph.symbols, graph.witness, _SECONDS_TO_SIMPLIFY)
        constraints = simplified([Failure((), constraint) for constraint in constraints], space)
    return [constraint.text for constraint in constraints]
