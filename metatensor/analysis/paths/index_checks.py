"""What a program's indices require of its sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.dataflow import Slice
from ...core.tape import Node, Value
from ...core.traits import Lookup, MaskedWrite
from ...executors.folding import CONSTANT_FOLDER
from ...graph.graph import Graph, cached_per_graph
from ...runtime.errors import Operand, OutOfRangeError
from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Condition, Kind, Substitution, Symbol, Truth, all_of, any_of, symbols_of
from ...symbolic.substitution import satisfies
from ...values.ranges import ValueRange
from .guards import first_broken
from .index_ranges import IndexRanges

if TYPE_CHECKING:
    from numpy.typing import NDArray


class IndexCheck(NamedTuple):
    """A tensor of indices, or a mask, and what its operator says that it must fit."""

    node: Node
    indices: Value
    use: Lookup | MaskedWrite


class ComputedCheck(NamedTuple):
    """Indices or a mask that follow from the sizes, with the calls that compute them."""

    check: IndexCheck
    part: Slice
    # The sizes at which their outer bounds show that they fit. At others they have to be computed.
    proved_where: Truth

    @property
    def symbol_names(self) -> set[str]:
        """The sizes that decide whether they fit."""
        use = self.check.use
        limit = use.size if isinstance(use, Lookup) else use.available + self.check.node.outputs[0].layout.numel
        return self.part.symbol_names | {
            symbol.name for symbol in (*symbols_of(limit), *self.check.indices.layout.symbols)
        }


class OpenLookup(NamedTuple):
    """The condition under which indices fit, their line, and why nothing is known of other sizes."""

    fits: Truth
    place: SourceLocation
    reason: str


class IndexChecks:
    """`requirements` come from indices that attain their bounds. `unproved` ones can be computed at given sizes."""

    def __init__(self, graph: Graph) -> None:
        self.requirements: list[Condition] = []
        # Those of the requirements that rest on `assumptions` about values. A run leaves them to its kernels.
        self.uncertain: list[Condition] = []
        self.assumptions: set[str] = set()
        # What indices need of a size that values decide, as `x[mask][[2]]` needs three elements.
        self.on_values: list[Condition] = []
        self.unproved: list[ComputedCheck] = []
        # Those inside a `try`. Where they fail, the model goes on in a way that was not traced.
        self.caught: list[OpenLookup] = []
        # Those that fail at fixed or declared sizes only by a guess at an input's values, which makes no fault.
        self.guessed: list[OpenLookup] = []
        # Those that may fail inside a `try` of an installed package, which mostly just rewords the error.
        self.in_installed_try: list[SourceLocation] = []
        # The first lookup that fails at every size.
        self.error: OutOfRangeError | None = None
        ranges, inputs = IndexRanges(graph), {given.value.storage for given in graph.user_inputs}
        for check in _checks_in(graph):
            indices, use = check.indices, check.use
            part = ranges.slice_from_sizes(ranges.use(indices, check.node))
            proved_where: Truth = False
            if isinstance(use, Lookup):
                # The indices in an input are the caller's, and an example of plain sizes may well have padding.
                is_example = part is None and indices.storage.known and not indices.layout.symbols
                if not indices.dtype.is_integer or indices.storage in inputs or is_example:
                    continue
                found = ranges.of(indices, check.node)
                proved_where = _fits_range(check, use, found)
                if found.attained and (use.ignored is None or found.is_at_least(use.ignored + 1)):
                    reason = f"indices from {found.low} to {found.high} must lie below {use.size}"
                    is_guess = proved_where is not True and ranges.rests_on_a_guess(found)
                    self._require(check, proved_where, reason, found.assumptions, is_guess)
                    continue
            elif part is None and not use.allows_surplus:
                has_room = any_of([use.available == 1, use.available <= indices.layout.numel])
                self._require(
                    check, has_room, f"a mask of {indices.layout.numel} elements cannot select {use.available}"
                )
            if part is not None and proved_where is not True:
                self.unproved.append(ComputedCheck(check, part, proved_where))

    def _require(
        self,
        check: IndexCheck,
        test: Truth,
        reason: str,
        assumptions: frozenset[str] = frozenset(),
        is_guess: bool = False,
    ) -> None:
        """File what a lookup needs under the attribute that says what follows from it."""
        if assumptions and test is not True:
            reason += f", if {' and '.join(sorted(assumptions))}"
            self.assumptions |= assumptions
        node = check.node
        if test is not True and node.is_in_try and not node.is_in_own_try:
            self.in_installed_try.append(node.place)
        if test is not True and node.is_in_own_try and not any(symbol.from_data for symbol in symbols_of(test)):
            reason = "these indices are out of range inside a `try`, and what follows then was not traced"
            self.caught.append(OpenLookup(test, node.place, reason))
        elif isinstance(test, Cond) and any(symbol.from_data for symbol in test.symbols):
            if not assumptions and not node.is_in_own_try:
                self.on_values.append(Condition(Kind.REQUIREMENT, test, node.place, reason))
        elif is_guess and (test is False or any(map(is_limited, symbols_of(test)))):
            self.guessed.append(OpenLookup(test, node.place, f"{reason}; other values may fit"))
        elif test is False and self.error is None:
            error = self.error = OutOfRangeError(reason)
            error.operator, error.place = node.call.operator.stem, node.place
            error.operands = (
                Operand("input", repr(node.inputs[0].layout)),
                Operand("index", repr(check.indices.layout)),
            )
        elif isinstance(test, Cond) and all(condition.test is not test for condition in self.requirements):
            requirement = Condition(Kind.REQUIREMENT, test, node.place, reason)
            self.requirements.append(requirement)
            if assumptions:
                self.uncertain.append(requirement)

    @property
    def certain_requirements(self) -> list[Condition]:
        """The requirements that hold whatever the values are."""
        return [needed for needed in self.requirements if needed not in self.uncertain]

    def hold(self, graph: Graph, sizes: Mapping[str, int]) -> bool | None:
        """Whether all indices fit at these sizes. None if some are too many to compute."""
        at_sizes = Substitution(sizes)
        if self.error or not all(satisfies(at_sizes, condition.test) for condition in self.requirements):
            return False
        if first_broken(graph, self.on_values, sizes) is not None:
            return False
        if not self.fit_in_every_try(sizes) or not all(satisfies(at_sizes, lookup.fits) for lookup in self.guessed):
            return None
        answers = {fits for _, fits in self.computed(sizes)}
        if False in answers:
            return False
        return None if None in answers else True

    def fit_in_every_try(self, sizes: Mapping[str, int]) -> bool:
        """If not, the model takes an `except` that the trace did not."""
        return all(satisfies(Substitution(sizes), lookup.fits) for lookup in self.caught)

    def computed(
        self, sizes: Mapping[str, int], most_bytes: int | None = None
    ) -> Iterator[tuple[IndexCheck, bool | None]]:
        """Whether each unproved lookup fits at these sizes. Layers that repeat one count once."""
        at_sizes, seen = Substitution(sizes), set()
        for check, part, proved_where in self.unproved:
            if at_sizes(proved_where) is True:
                continue
            # Whether a mask fits depends on the other operands' shapes too.
            call = check.node.call if isinstance(check.use, MaskedWrite) else None
            key = call, check.indices.layout, check.use._replace(parameter="", position=None), part.structure
            if key not in seen and part.symbol_names <= sizes.keys():
                seen.add(key)
                arrays = CONSTANT_FOLDER.compute(part, [check.indices], sizes, most_bytes=most_bytes)
                yield check, None if arrays is None else _fits(check, arrays[0], at_sizes)


@cached_per_graph
def index_checks(graph: Graph) -> IndexChecks:
    """What a graph's indices require of its sizes."""
    return IndexChecks(graph)


def size_guards(graph: Graph) -> list[Condition]:
    """All that a graph needs of the free sizes: its own conditions, and then those of its indices."""
    return [*graph.size_conditions, *index_checks(graph).requirements]


def all_guards(graph: Graph) -> list[Condition]:
    """A graph's own conditions, and then what its indices need of values."""
    return [*graph.conditions, *index_checks(graph).on_values]


def is_limited(size: Symbol) -> bool:
    """Whether the user declared which values of a size must work."""
    return size.low > 1 or size.high != math.inf or size.multiple != 1


def _fits_range(check: IndexCheck, lookup: Lookup, found: ValueRange) -> Truth:
    """The condition under which all numbers of a range are valid indices."""
    if found.low is None or found.high is None:
        return False
    fits = all_of([found.low >= (-lookup.size if lookup.counts_from_end else 0), found.high < lookup.size])
    return any_of([fits, lookup.is_void, check.indices.layout.numel == 0])


def _fits(check: IndexCheck, indices: NDArray[Any], at_sizes: Substitution) -> bool | None:
    use = check.use
    if isinstance(use, Lookup):
        if symbols_of(at_sizes(use.size)):
            # Values decide the size that is indexed.
            return None if indices.size else True
        if satisfies(at_sizes, use.is_void):
            return True
        size = at_sizes(use.size)
        lowest = -size if use.counts_from_end else 0
        used = indices[indices != at_sizes(use.ignored)]
        return bool(((used >= lowest) & (used < size)).all())
    available, selected = at_sizes(use.available), int(indices.sum())
    if not use.allows_surplus:
        return available in (1, selected)
    # The mask is broadcast to the result.
    repeats = at_sizes(check.node.outputs[0].layout.numel) // max(indices.size, 1)
    return bool(selected * repeats <= available)


def _checks_in(graph: Graph) -> Iterator[IndexCheck]:
    for node in graph.nodes:
        indexing = node.call.operator.indexing
        if indexing is None:
            continue
        arguments = node.arguments
        for use in node.call.evaluate(indexing):
            if isinstance(use, MaskedWrite) and any(symbol.from_data for symbol in symbols_of(use.available)):
                continue
            argument = arguments[use.parameter]
            yield IndexCheck(node, argument if use.position is None else argument[use.position], use)
