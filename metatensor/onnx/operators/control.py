"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.checks import require
from ...core.dtypes import bool_
from ...core.operands import axis_of
from ...symbolic import Size
from ..elements import Elements, as_shaped, as_tensor
from .registry import Ints, Item, Number, Subgraph, op
from .rounds import Outcome, run_rounds


@op("If")
def if_(condition: Number, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    """A condition on sizes is a path of its own, and one on values a branch on values."""
    return tuple(then_branch() if condition else else_branch())


@op("Loop")
def loop(count: Number | None = None, condition: Number | None = None, *state: Item, body: Subgraph) -> tuple[Any, ...]:
    def one_round(index: Size, carried: Sequence[Any]) -> Outcome:
        goes_on, *results = body(Elements.of([index], ()), Elements.of([True], (), bool_), *carried)
        return Outcome(as_shaped(goes_on), results[: len(state)], results[len(state) :])

    last, stacked = run_rounds(one_round, count if condition is None or condition else 0, state)
    return (*last, *stacked)


@op("Scan", since=9)
def scan(
    *inputs: Item,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Any, ...]:
    require(0 < num_scan_inputs <= len(inputs), "{} of {} inputs cannot be scanned", num_scan_inputs, len(inputs))
    state, scanned = inputs[:-num_scan_inputs], []
    for position, tensor in enumerate(map(as_tensor, inputs[-num_scan_inputs:])):
        tensor = tensor.movedim(_at(scan_input_axes, position), 0)
        scanned.append(tensor.flip(0) if _at(scan_input_directions, position) else tensor)
        require(
            tensor.shape[0] == scanned[0].shape[0], "scans of {} and {} steps", scanned[0].shape[0], tensor.shape[0]
        )

    def one_round(index: Size, carried: Sequence[Any]) -> Outcome:
        results = body(*carried, *[tensor.select(0, index) for tensor in scanned])
        return Outcome(None, results[: len(state)], results[len(state) :])

    last, stacked = run_rounds(one_round, scanned[0].shape[0], state)
    outputs = []
    for position, tensor in enumerate(map(as_tensor, stacked)):
        tensor = tensor.flip(0) if _at(scan_output_directions, position) else tensor
        outputs.append(tensor.movedim(0, axis_of(_at(scan_output_axes, position), tensor.ndim)))
    return (*last, *outputs)


def _at(values: Ints, position: int) -> int:
    return values[position] if values else 0
