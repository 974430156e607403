"""Trying a range of plain sizes where no path covers them all, as behind a loop over a size. That proves nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...symbolic import Symbol, Truth
from ...symbolic.limits import current_limits
from ...symbolic.witness import witness_near
from ...tracing.blame import is_operators_refusal
from ..paths.explorer import Path, PathExplorer, error_of
from ..paths.guards import broken_guard
from ..paths.index_checks import index_checks

# 1, small, odd, round and realistic sizes.
_SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 17, 32, 64, 100, 128, 256, 512, 1024)
_FURTHEST_STEP = 64
# No size is tried whose trace would take more than these shares of the limits on one trace.
_SHARE_OF_OPERATORS = 1 / 40
_SHARE_OF_SECONDS = 1 / 8
# Nor one that would compute more values than these.
_MOST_COMPUTED_BYTES = 1 << 29


@dataclass(frozen=True)
class Sample:
    """Plain sizes that were traced, and what the model raises there, or None if it works."""

    sizes: Mapping[str, int]
    error: Exception | None
    # The sizes that were varied, from sample to sample.
    varied: tuple[str, ...]


@dataclass(frozen=True)
class _Cost:
    size: int
    operators: int
    computed_bytes: int
    seconds: float


def sample_sizes(
    explorer: PathExplorer, names: Sequence[str], works: Truth, symbols: Mapping[str, Symbol], near: Mapping[str, int]
) -> list[Sample]:
    """Traces at growing values of `names`, all of which meet `works`, until they get too long."""
    samples: list[Sample] = []
    costs: list[_Cost] = []
    for sizes in _trials(names, works, symbols, near):
        size = max(1, *[sizes[name] for name in names])
        if _would_take_too_long(costs, size):
            break
        started = time.thread_time()
        path = explorer.trace(None, sizes)
        if path.is_undecided or path.guessed_numbers:
            break
        error = error_of(path)
        if error is None:
            costs.append(_Cost(size, _operators_in(path), _computed_bytes(path), time.thread_time() - started))
        if error is None and not is_sure_to_work(path):
            continue
        # The model's own exception behind a guess at values says nothing of the sizes.
        if error is None or not path.value_branches or is_operators_refusal(error):
            samples.append(Sample(sizes, error, tuple(names)))
    return samples


def is_sure_to_work(plain: Path) -> bool:
    """Whether a trace at plain sizes ended well, with no number made up and no index or mask that does not fit."""
    if error_of(plain) is not None or plain.guessed_numbers:
        return False
    sizes = plain.graph.size_witness
    return broken_guard(plain.graph, sizes) is None and index_checks(plain.graph).hold(plain.graph, sizes) is True


def _trials(
    names: Sequence[str], works: Truth, symbols: Mapping[str, Symbol], near: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    """For each goal, sizes that work as far as is known, with `names` at the goal or a little above it."""
    ends = {int(end) for name in names for end in (symbols[name].low, symbols[name].high) if end != math.inf}
    seen = []
    for goal in sorted({*_SIZES, *ends}):
        goals = (dict.fromkeys(names, size) for size in range(goal, goal + _FURTHEST_STEP))
        sizes = next(filter(None, (witness_near([works], symbols, near, moved, names) for moved in goals)), None)
        if sizes is not None and sizes not in seen:
            seen.append(sizes)
            yield sizes


def _would_take_too_long(costs: Sequence[_Cost], size: int) -> bool:
    if not costs:
        return False
    limits, first, last = current_limits(), costs[max(len(costs) - 3, 0)], costs[-1]
    operators = _extrapolated(first.size, first.operators, last.size, last.operators, size)
    computed = _extrapolated(first.size, first.computed_bytes, last.size, last.computed_bytes, size)
    if operators > limits.operators * _SHARE_OF_OPERATORS or computed > _MOST_COMPUTED_BYTES:
        return True
    # The last stop, for work that we cannot count, as in the model's own NumPy code.
    return last.seconds * min(size / last.size, 2) > limits.seconds * _SHARE_OF_SECONDS


def _extrapolated(first_size: int, first: float, last_size: int, last: float, size: int) -> float:
    """The cost at `size` by the power law through two points, so that nested loops count as such."""
    if last_size <= first_size or not 0 < first < last:
        return last
    return last * math.pow(size / last_size, math.log(last / first) / math.log(last_size / first_size))


def _operators_in(path: Path) -> int:
    """Count a call once for each of its results, since a loop over rows gets them all from one."""
    return sum(len(node.outputs) or 1 for node in path.graph.nodes)


def _computed_bytes(path: Path) -> int:
    """The bytes of all tensors that follow from the sizes, if the trace needs the values of any."""
    if not path.computed and not index_checks(path.graph).unproved:
        return 0
    known = {value.storage for node in path.graph.nodes for value in node.outputs if value.storage.known}
    return sum(storage.nbytes for storage in known if isinstance(storage.nbytes, int))
