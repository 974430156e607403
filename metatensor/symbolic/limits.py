"""Where work that might never end is cut off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .errors import SpecError, UndecidedError


class Limits(NamedTuple):
    """The most that a check, a trace or a formula may take before it counts as undecided."""

    # For one check: the paths that it traces, and the time after which it starts no more.
    paths: int = 64
    seconds: float = 120.0
    # For one solver query.
    solver_seconds: float = 2.0
    # For one trace.
    operators: int = 2_000_000
    conditions: int = 5_000
    # For one size: the factors in its formula, and how deeply they nest.
    formula_factors: int = 20_000
    formula_depth: int = 100
    # For building a model, which `seconds` limits too: the Python objects that it makes, and what it is asked for.
    objects: int = 10_000_000
    layers: int = 10_000
    labels: int = 1_000_000
    ranks: int = 16_384


class LimitError(UndecidedError):
    """A limit was reached. That says nothing against the model."""

    @classmethod
    def of(cls, what: str, limit: str) -> LimitError:
        """The error for `what` happened, with advice on how to raise the named limit."""
        return cls(f"{what}; raise the limit with metatensor.limits({limit}=...) or --limit {limit}=...")


_limits = ContextVar("metatensor_limits", default=Limits())  # noqa: B039
current_limits = _limits.get


@contextmanager
def limits(**changes: float) -> Iterator[None]:
    """Change limits within a block: paths, seconds, solver_seconds, operators, conditions and so on."""
    for name, value in changes.items():
        if name not in Limits._fields:
            raise SpecError(f"there is no limit named {name!r}; the limits are: {', '.join(Limits._fields)}")
        if not isinstance(value, int | float) or not value > 0:
            raise SpecError(f"the limit {name} must be a positive number, not {value!r}")
    token = _limits.set(current_limits()._replace(**changes))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _limits.reset(token)


def require_short(factors: int, depth: int = 0) -> None:
    """Refuse a formula that has grown past the limits."""
    most = current_limits()
    if factors > most.formula_factors:
        raise LimitError.of(f"a size's formula passed {most.formula_factors:,} factors", "formula_factors")
    if depth > most.formula_depth:
        raise LimitError.of(f"a size's formula nests deeper than {most.formula_depth}", "formula_depth")


def require_at_most(limit: str, count: int, what: str) -> None:
    """Refuse a count, which `what` names, that is past the named limit."""
    if count > (most := getattr(current_limits(), limit)):
        raise LimitError.of(f"{what} is {count:,}, and more than {most:,} {limit} are not built", limit)
