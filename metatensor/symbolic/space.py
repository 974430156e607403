"""Questions about conditions on the free sizes, within a budget."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from .bounds import bounds
from .conditions import Cond, Truth, conjuncts
from .facts import Facts
from .substitution import Substitution, satisfies
from .term import Symbol
from .witness import Budget, NoWitness, Witness, find_witness, valid_values

_NEAR = 2048


class SizeSpace:
    """The free sizes, and questions about conditions on them."""

    def __init__(self, symbols: Mapping[str, Symbol], near: Mapping[str, int], seconds: float = math.inf) -> None:
        """Set up searches for sizes close to `near`. After `seconds` of counted work, z3 is asked no more."""
        self.symbols, self.near, self._budget = symbols, near, Budget(seconds)

    def find(self, *tests: Truth, near: Mapping[str, int] | None = None) -> Witness | NoWitness:
        return find_witness(tests, self.symbols, near or self.near, budget=self._budget)

    def is_impossible(self, *tests: Truth) -> bool:
        """Whether it is proved that no sizes meet all the tests."""
        return self.find(*tests) is NoWitness.IMPOSSIBLE

    def closest(self, works: Truth, sizes: Mapping[str, int], names: Iterable[str]) -> Witness | NoWitness:
        """Working sizes in which each of `names`, in turn, is as close to its value in `sizes` as it can be."""
        found = self.find(works, near=sizes)
        if isinstance(found, NoWitness):
            return found
        for name in dict.fromkeys(names):
            goal = {**found, name: sizes[name]}
            trials = [goal] if satisfies(Substitution(goal), works) else self._beside(works, goal, name)
            found = min([found, *trials], key=lambda trial: abs(trial[name] - sizes[name]))
        return found

    def nearest(self, works: Truth, sizes: Mapping[str, int], names: Iterable[str]) -> list[dict[str, int]]:
        """Working sizes that differ from `sizes` in one of `names`, below and above. Failing that, any."""
        found = [trial for name in sorted(names) for trial in self._beside(works, sizes, name)]
        anywhere = None if found else self.find(works, near=sizes)
        return [anywhere] if isinstance(anywhere, dict) else found[:4]

    def _beside(self, works: Truth, sizes: Mapping[str, int], name: str) -> Iterator[dict[str, int]]:
        """The nearest working sizes below `sizes` along one name, and then above."""
        declared, facts = self.symbols[name], Facts()
        # A limit such as `n <= 128` spares trying the values beyond it.
        for part in conjuncts(works):
            if isinstance(part, Cond) and part.kind == "ge" and part.symbols == {declared}:
                facts.add(part)
        low, high = bounds(facts.narrowed(declared))
        for step in -1, 1:
            near = range(sizes[name] + step, sizes[name] + step * _NEAR, step)
            values = (value for value in near if low <= value <= high)
            for value in islice(valid_values([works], [declared], sizes, values), 1):
                yield {**sizes, name: value}
