"""What does not change a verdict, but is most likely a bug."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...graph.graph import show_sizes
from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Substitution, Symbol, Truth, bounds
from ...symbolic.conditions import conjuncts
from ...symbolic.facts import Facts
from ...symbolic.sizes import split_constant
from ...tracing.model_warnings import ModelWarning
from .constraints import describe
from .verdict import Verdict


def suspicions(verdict: Verdict, stated: Mapping[str, int]) -> list[ModelWarning]:
    """Collect warnings: of constraints that take a size's freedom, and then the model's own, one for each line."""
    return [*_narrow_constraints(verdict, stated), *_warnings_heard(verdict)]


def _narrow_constraints(verdict: Verdict, stated: Mapping[str, int]) -> Iterator[ModelWarning]:
    """Warn of constraints that look like bugs, as `t == 1` from a missing `.contiguous()` or `b == t` from a mask.

    One that only asks for the `stated` sizes is meant.
    """
    for needed in verdict.requirements:
        unstated = [part for part in conjuncts(needed.test) if Substitution(stated)(part) is not True]
        if narrow := list(filter(_takes_freedom, unstated)):
            cause = needed.reason if needed.error is None else f"{type(needed.error).__name__}: {needed.error}"
            summary = f"works only for {' and '.join(map(describe, narrow))}"
            yield ModelWarning(summary, needed.place or SourceLocation(), cause.partition("\n")[0])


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
    for path in [verdict.main, *[path for path in verdict.paths if path.error is None and not path.is_unlikely]]:
        for warning in path.warnings:
            if warning.place.position not in seen:
                seen.add(warning.place.position)
                sizes = show_sizes(path.graph.size_witness)
                yield warning if path is verdict.main else warning._replace(detail=f"at {sizes}")
