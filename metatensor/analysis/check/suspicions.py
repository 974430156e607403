"""What does not change a verdict, but is most likely a bug."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph.graph import show_sizes
from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Symbol, Truth, bounds
from ...symbolic.conditions import conjuncts
from ...symbolic.facts import Facts
from ...symbolic.sizes import split_constant
from ...tracing.model_warnings import ModelWarning
from .constraints import describe
from .verdict import Verdict


def suspicions(verdict: Verdict) -> list[ModelWarning]:
    """Collect warnings: of constraints that take a size's freedom, and then the model's own, one for each line."""
    return [*_narrow_constraints(verdict), *_warnings_heard(verdict)]


def _narrow_constraints(verdict: Verdict) -> Iterator[ModelWarning]:
    """Warn of constraints that look like bugs, as `t == 1` from a missing `.contiguous()` or `b == t` from a mask."""
    for each in verdict.requirements:
        if narrow := [part for part in conjuncts(each.test) if _takes_freedom(part)]:
            cause = each.reason if each.error is None else f"{type(each.error).__name__}: {each.error}"
            summary = f"works only for {' and '.join(map(describe, narrow))}"
            yield ModelWarning(summary, each.place or SourceLocation(), cause.partition("\n")[0])


def _takes_freedom(test: Truth) -> bool:
    """Whether a test forces a size to one value or two sizes to be equal, or is a choice among such tests."""
    if not isinstance(test, Cond):
        return False
    if test.kind == "or":
        # `n == 64 or n == 128` is a choice that the model offers, and `b == t or b == 1` an accident of broadcasting.
        is_choice = len(test.symbols) == 1
        return not is_choice and all(any(map(_takes_freedom, conjuncts(part))) for part in test.args)
    if len(test.symbols) == 1:
        facts = Facts()
        facts.add(test)
        low, high = bounds(facts.narrowed(next(iter(test.symbols))))
        return low == high
    if test.kind != "eq":
        return False
    terms, constant = split_constant(test.args[0])
    are_names = all(len(monomial) == 1 and isinstance(monomial[0], Symbol) for monomial, _ in terms)
    return are_names and constant == 0 and sorted(factor for _, factor in terms) == [-1, 1]


def _warnings_heard(verdict: Verdict) -> Iterator[ModelWarning]:
    seen = set()
    for path in [verdict.main, *[each for each in verdict.paths if each.error is None and not each.is_unlikely]]:
        for each in path.warnings:
            if each.place.position not in seen:
                seen.add(each.place.position)
                sizes = show_sizes(path.graph.size_witness)
                yield each if path is verdict.main else each._replace(detail=f"at {sizes}")
