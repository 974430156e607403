"""How many rows go in each chunk."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice

from ...runtime.errors import RunError
from ...symbolic import Condition, Kind, Substitution, bounds
from ...symbolic.facts import Facts
from ...symbolic.sizes import admits
from ...symbolic.substitution import satisfies
from ..memory.budgets import show_bytes
from ..paths.index_checks import size_guards
from .following import RowFlow

# How many sizes of chunk are tried, from the largest down, and among how many numbers they are looked for.
_CANDIDATES = 64
_NUMBERS = 1 << 16


def chunk_sizes(
    flow: RowFlow,
    sizes: Mapping[str, int],
    peak: Callable[[int], int],
    memory: int,
    most_rows: int,
    meets_branches: bool,
) -> list[int]:
    """Equal chunks, as large as fit in `memory` and meet the graph's constraints, and one or two that take the rest.

    `peak` gives the bytes for a number of rows. A chunk has more than `most_rows` only if the constraints say so.
    `meets_branches` insists that each chunk takes the graph's side of the branches on sizes.
    """
    name = min(flow.count.names)
    total, peak = sizes[name], cache(peak)
    fitting = bisect_right(range(1, total + 1), memory, key=peak)
    if total and not fitting:
        raise RunError(f"one row takes {show_bytes(peak(1))}, and the memory for a chunk is {show_bytes(memory)}")
    guards = [guard for guard in size_guards(flow.graph) if flow.count.is_in(guard.test)]
    # A chunk runs on the path of the whole, whichever side it would take by itself. But it is best that they agree.
    requirements = [guard for guard in guards if meets_branches or guard.kind is Kind.REQUIREMENT]
    for conditions in guards, requirements:
        for largest in dict.fromkeys([min(fitting, most_rows), fitting]):
            found = _Chunking(flow, sizes, conditions, lambda rows: peak(rows) <= memory).divide(total, largest)
            if found is not None:
                return found
    symbol = flow.graph.symbols[name]
    needs = [str(condition.test) for condition in requirements]
    needs += [f"{name} >= {symbol.low}"] if symbol.low > 1 or not total else []
    needs += [f"{name} % {symbol.multiple} == 0"] if symbol.multiple > 1 else []
    raise RunError(
        f"{name} = {total} cannot be cut into chunks of at most {fitting} rows, which is what fits in "
        f"{show_bytes(memory)}, that each meet: {', '.join(needs) or 'what was declared for it'}"
    )


class _Chunking:
    def __init__(
        self, flow: RowFlow, sizes: Mapping[str, int], conditions: Sequence[Condition], fits: Callable[[int], bool]
    ) -> None:
        self._symbols = [flow.graph.symbols[name] for name in flow.count.names]
        others = Substitution({name: size for name, size in sizes.items() if name not in flow.count.names})
        self._tests = [others(condition.test) for condition in conditions]
        self._fits = fits

    def divide(self, total: int, largest: int) -> list[int] | None:
        if total <= largest and self._admits(total):
            return [total]
        facts = Facts()
        for test in self._tests:
            facts.add(test)
        largest = int(min(largest, *[bounds(facts.narrowed(symbol))[1] for symbol in self._symbols]))
        step = self._symbols[0].multiple
        numbers = range(largest - largest % step, 0, -step)[:_NUMBERS]
        candidates = list(islice(filter(self._admits, numbers), _CANDIDATES))
        for size in candidates:
            count, rest = divmod(total, size)
            # A rest that is too short joins the last full chunk, and the two are cut anew.
            endings = [[rest] if rest else [], [size + rest], *[[each, size + rest - each] for each in candidates]]
            for ending in endings:
                is_valid = count and all(0 < each <= largest and self._admits(each) for each in ending)
                if is_valid and all(map(self._fits, {size, *ending})):
                    return [size] * ((total - sum(ending)) // size) + ending
        return None

    def _admits(self, rows: int) -> bool:
        at_rows = Substitution({symbol.name: rows for symbol in self._symbols})
        return all(admits(symbol, rows) for symbol in self._symbols) and all(
            satisfies(at_rows, test) for test in self._tests
        )
