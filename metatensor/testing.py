"""Assertions for your own test suites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .api.check import Report, check, shown_graph
from .api.executor_conformance import assert_executor_conforms
from .graph.graph import show_sizes
from .tensor.specs import parse_layout

__all__ = ["assert_executor_conforms", "assert_works"]


def assert_works(
    function: Callable[..., Any],
    /,
    *args: Any,
    returns: str | None = None,
    at: Iterable[Mapping[str, int]] | None = None,
    **kwargs: Any,
) -> Report:
    """Fail unless `function` works for all sizes of its inputs, or for those listed in `at`.

    `returns` is a spec, such as "float32[batch, 10]", for the first tensor of the result.
    """
    __tracebackhide__ = True
    report = check(function, *args, **kwargs)
    if report.errors or (at is None and (report.undecided or report.requirements)):
        raise AssertionError(f"the model is not known to work for all sizes\n{report}")
    for sizes in at or ():
        if not report.holds(**sizes):
            raise AssertionError(f"the model is not known to work at {show_sizes(sizes)}\n{report}")
    first = next(iter(shown_graph(report).output_values.values()), None)
    if returns is not None and repr(first) != repr(parse_layout(returns)):
        raise AssertionError(f"the result is {first}, not {returns}")
    return report
