"""`estimate_memory`, and the `Memory` that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..analysis.check.constraints import describe
from ..analysis.check.forced_sizes import forced_sizes
from ..analysis.memory.breakdown import MemoryAtSizes
from ..analysis.memory.budgets import parse_budget
from ..analysis.memory.card_fitting import CLOSE_ENOUGH, Largest, first_below, largest_on_card
from ..analysis.memory.estimate import MemoryModel, NoValuesError, PathMemory, audited_path
from ..analysis.memory.fitting import Fullness, VariedSize, largest_by_interpolation, largest_size
from ..analysis.memory.loops import with_loops_proved
from ..analysis.memory.parameters import parameter_count
from ..analysis.memory.peaks import split_common
from ..analysis.memory.stated import assumptions_of
from ..analysis.paths.explorer import Path, PathExplorer
from ..analysis.paths.index_checks import size_guards
from ..core.cards import Card, chosen_card
from ..hardware.cards import CardName, card_of, find_card, moved_to
from ..hardware.overheads import allocator_for
from ..runtime.errors import InternalError, SizeError
from ..runtime.interrupts import interruptible
from ..runtime.locations import SourceLocation
from ..symbolic import Dim, Kind, MetaTensorError, Size, SpecError, Substitution, UndecidedError
from ..symbolic.conditions import tightest
from ..symbolic.witness import NoWitness, find_witness
from ..tracing.blame import internal_errors_as_ours
from ..tracing.target import TraceTarget
from .annotations import target_of
from .breakdown import Breakdown
from .program import Program

if TYPE_CHECKING:
    import sympy

EAGER_FORMULA = "the formula is eager's, because Inductor schedules compiled code only once all sizes are given"


@dataclass(frozen=True)
class Fit:
    """Whether a model `fits` in `capacity` bytes at the sizes of the breakdown `at`.

    Where a size was varied, `largest` is its largest value that fits, or 0, and `at` is for that value or else for
    the smallest. No value above `limit` fits; that is more than `largest` only if too many lay between to try them all.
    """

    fits: bool
    capacity: int
    at: Breakdown
    largest: int | None = None
    limit: int | None = None
    # The name of the card, if it was one and not a budget.
    gpu: str | None = None


class Memory:
    """The memory of a program. Asked about sizes on another path, it has that one traced."""

    def __init__(self, program: Program, _model: MemoryModel | None = None) -> None:
        self.program = program
        self._model = _model or MemoryModel(program._explorer(), program._paths[0])
        # Unlike the program's, it may have general rounds.
        self._graph = self._model.main.graph
        self._main = self._model.on(self._model.main)

    @property
    def value_branches(self) -> list[SourceLocation]:
        """The lines at which the values of tensors decide the path. The estimate takes the worse side of each."""
        return list(self._model.value_branches)

    @property
    def device(self) -> str:
        """The device whose peak counts: the GPU if there is one. Of several it is the first; see `at().device`."""
        return self._main.devices[0]

    @cached_property
    def peak(self) -> sympy.Expr:
        """The bytes of the live tensors at their most, as a sympy expression in the free sizes.

        Inductor schedules only for given sizes. So while one is free, compiled code counts here as eager code.
        """
        from ..symbolic.export import largest_of, to_sympy

        common, rest = split_common(path_at(self, {}).short_cases)
        return to_sympy(common) + largest_of(rest)

    @property
    def formula(self) -> str:
        """`peak` in Python's syntax."""
        return self.formula_at({})

    def formula_at(self, sizes: Mapping[str, int]) -> str:
        """The formula with some of the sizes put in, on the path that they take."""
        return formula_of(path_at(self, sizes), sizes)

    @property
    def parameter_count(self) -> Size:
        """The number of parameters. Tied weights count once."""
        return parameter_count(self._graph)

    def at(self, /, **sizes: int) -> Breakdown:
        """The peak and its breakdown at these sizes. One that has only one valid value may be left out."""
        forced = self._forced(sizes)
        return self._at(sizes | forced, forced)

    def _forced(self, sizes: Mapping[str, int]) -> dict[str, int]:
        if all(name in sizes for name in self._graph.size_names):
            return {}
        with internal_errors_as_ours():
            return forced_sizes(self._model.explorer, self._model.main, self._graph.bind_sizes(sizes, partial=True))

    def _at(self, sizes: Mapping[str, int], forced: Mapping[str, int]) -> Breakdown:
        bound = self._graph.bind_sizes(sizes)
        try:
            return Breakdown(self._model.detailed_peak_at(bound), forced, self._model.value_branches)
        except MetaTensorError:
            raise
        except Exception as error:
            raise InternalError.of(error) from error

    def largest(self, size: str | Dim, budget: str | float, /, **sizes: int) -> int:
        """The largest value of one size at which the peak fits the budget and the model works, or 0."""
        name, limit = _name_of(size), parse_budget(budget)
        return largest_size(self._model, name, limit, self._others(name, sizes))

    def _others(self, name: str, sizes: Mapping[str, int]) -> dict[str, int]:
        """A value for every size but one."""
        given = {other: size for other, size in sizes.items() if other != name}
        is_whole = all(other in given for other in self._graph.size_names if other != name)
        others = self._graph.bind_sizes({**({} if is_whole else self._forced(given)), **given, name: 1})
        del others[name]
        return others

    def fit(
        self,
        sizes: Mapping[str, int] | None = None,
        *,
        budget: str | float | None = None,
        gpu: CardName | None = None,
        vary: str | Dim | None = None,
        expandable_segments: bool = False,
    ) -> Fit:
        """Whether the model fits at these sizes, or how large the size `vary` can be.

        Args:
            budget: A limit on the live tensors, as in "16GiB". Give either this or `gpu`.
            gpu: A card, which must hold the allocator's segments and the overheads too. The function is traced again
                if that was for another card.
            expandable_segments: Model the card's allocator with that setting.
        """
        capacity = capacity_of(budget, gpu)
        sizes = self._graph.bind_sizes(sizes or {}, partial=True)
        name = None if vary is None else _name_of(vary)
        if gpu is not None:
            return on_card(self, find_card(gpu))._fit_card(sizes, name, expandable_segments)
        if name is None:
            at = self.at(**sizes)
            return Fit(at.peak <= capacity, capacity, at)
        varied = VariedSize(self._graph, name, self._others(name, sizes))
        largest = largest_size(self._model, name, capacity, varied.others)
        at = self._at_value(varied, largest, sizes)
        return Fit(at.peak <= capacity, capacity, at, largest, largest)

    def _fit_card(self, sizes: Mapping[str, int], name: str | None, expandable_segments: bool) -> Fit:
        card = card_of(self._graph)

        if name is None:
            at = self.at(**sizes)
            return Fit(at.fits_on_card(expandable_segments), at.capacity, at, gpu=card.name)
        varied = VariedSize(self._graph, name, self._others(name, sizes))

        def fits_at(value: int) -> bool:
            try:
                peak = self._model.peak_at(varied.sizes_at(value or varied.smallest_valid()))
                return MemoryAtSizes(peak).fits_on_card(expandable_segments)
            except SizeError:
                return False

        def fullness_at(value: int) -> Fullness:
            at = self._at_value(varied, value, sizes)
            return Fullness(at.fits_on_card(expandable_segments), at.total(expandable_segments) / at.capacity)

        limit = largest_size(self._model, name, int(allocator_for(self._graph).limit), varied.others)
        if self._main.has_compiled_code:
            found = Largest(largest_by_interpolation(varied, fullness_at, limit, limit, CLOSE_ENOUGH), limit)
        else:
            found = largest_on_card(varied, fits_at, limit)
        if self._graph.repeats and found.value:
            # The search saw the tensors of skipped rounds lumped together, which the allocator places otherwise.
            found = Largest(first_below(varied, found.value, lambda value: fullness_at(value).fits), limit)
        at = self._at_value(varied, found.value, sizes)
        return Fit(at.fits_on_card(expandable_segments), at.capacity, at, found.value, found.limit, card.name)

    def _at_value(self, varied: VariedSize, value: int, given: Mapping[str, int]) -> Breakdown:
        """The breakdown at a value of the varied size, or at its smallest valid value if `value` is 0."""
        forced = {name: size for name, size in varied.others.items() if name not in given}
        return self._at(varied.sizes_at(value or varied.smallest_valid()), forced)

    def largest_valid(self, name: str, most: int, others: Mapping[str, int], on_this_path: bool = False) -> int:
        """The largest value of a size up to `most` that meets the model's requirements, or 0."""
        return VariedSize(self._graph, name, others).largest_valid(most, on_this_path)

    def smallest_valid(self, name: str, others: Mapping[str, int]) -> int:
        """The smallest value of a size that meets the model's requirements."""
        return VariedSize(self._graph, name, others).smallest_valid()

    def _formula_with_sizes(self) -> str:
        """The formula, and the sizes for which it holds if others take another path."""
        turns = self._model.main.turns
        return f"{self.formula} where {describe(tightest(turns))}" if turns else self.formula

    def __repr__(self) -> str:
        line = f"peak bytes on {devices_text(self._main)}: {self._formula_with_sizes()}"
        caveat = EAGER_FORMULA if self._graph.size_names else self.at().left_eager
        return f"{line}; {caveat}" if caveat and self._main.has_compiled_code else line

    def _repr_html_(self) -> str:
        from .notebook import table

        row = devices_text(self._main), f"{self.parameter_count:,}", self._formula_with_sizes()
        return table(("device", "parameters", "peak bytes"), [row])


def formula_of(path: PathMemory, sizes: Mapping[str, int]) -> str:
    """A path's peak in Python's syntax, with these sizes put in."""
    common, rest = split_common(list(dict.fromkeys(map(Substitution(sizes), path.short_cases))))
    return str(common) if len(rest) == 1 else f"{common} + max({', '.join(map(str, rest))})".removeprefix("0 + ")


def path_at(memory: Memory, sizes: Mapping[str, int]) -> PathMemory:
    """The path whose formula is right for these sizes, which need not be all of them. The main one, if that is."""
    main, graph, at_sizes = memory._main, memory._graph, Substitution(sizes)
    takes_main = all(at_sizes(guard.test) is not False for guard in size_guards(graph))
    if (sizes or main.has_compiled_code) and sizes.keys() >= set(graph.size_names):
        peak = memory._model.peak_at(sizes)
        with suppress(NoValuesError):
            if (
                takes_main
                and peak.path.has_compiled_code == main.has_compiled_code
                and main.peak_at(sizes).most == peak.most
            ):
                return main
        return peak.path
    if takes_main and all(at_sizes(choice) is not False for choice in main.layout_choices):
        return main
    requirements = [at_sizes(guard.test) for guard in size_guards(graph) if guard.kind is Kind.REQUIREMENT]
    rest = find_witness(requirements, graph.symbols, graph.witness, fixed=sizes)
    whole = {name: (graph.witness if isinstance(rest, NoWitness) else rest)[name] for name in graph.size_names}
    return memory._model.eager_peak_at(whole | dict(sizes)).path


def breakdown_if_settled(memory: Memory, sizes: Mapping[str, int]) -> Breakdown | None:
    """`memory.at`, or None if some size is still free."""
    forced = memory._forced(sizes)
    whole = memory._graph.bind_sizes({**sizes, **forced}, partial=True)
    return memory._at(whole, forced) if whole.keys() >= set(memory._graph.size_names) else None


def general_assumptions(memory: Memory) -> list[str]:
    """The assumptions behind the formula, for a result that has no breakdown."""
    return assumptions_of(memory._main.peak_at(memory._graph.size_witness), {}, memory.value_branches)


def on_card(memory: Memory, card: Card) -> Memory:
    """The same estimate for this card."""
    if not memory.device.startswith("cuda"):
        raise SpecError(
            f"the model ran on the {memory.device}, whose kernels need other memory, so that says nothing of "
            f"{card.name}; trace it on cuda, or give a budget"
        )
    return memory if memory._graph.memory.card == card else memory_of(_for_card(memory.program, card))


def _for_card(program: Program, card: Card) -> TraceTarget | Program:
    if program._target is not None:
        return replace(program._target, card=card)
    return Program([Path(moved_to(path.graph, card)) for path in program._paths], None)


def devices_text(path: PathMemory) -> str:
    """The device that the formula is for, in words."""
    first, *others = path.devices
    return f"the fullest of {', '.join([first, *others])}" if others else first


def _name_of(size: str | Dim) -> str:
    """The name of a size that is given as a string, a `Dim` or a sympy symbol from a result."""
    return size if isinstance(size, str) else size.name


def capacity_of(budget: str | float | None, gpu: CardName | None) -> int:
    """The bytes of a budget or of a card."""
    if budget is not None and gpu is None:
        return parse_budget(budget)
    if gpu is not None and budget is None:
        return find_card(gpu).usable_bytes
    raise SpecError("choose either a budget or a gpu")


@interruptible
def estimate_memory(function: Callable[..., Any] | Program, /, *args: Any, **kwargs: Any) -> Memory:
    """The memory that a function, or a traced program, takes."""
    if not isinstance(function, Program):
        return memory_of(target_of(function, args, kwargs))
    card = chosen_card()
    return memory_of(function if card is None or card == function._graph.memory.card else _for_card(function, card))


@interruptible
def memory_of(source: TraceTarget | Program) -> Memory:
    """Estimate the memory of a trace target or a program, on the worst path that values can take."""
    if isinstance(source, TraceTarget):
        source = Program([audited_path(PathExplorer(source))], source)
    if (error := source._paths[0].error) is not None and source._target and source._target.frontend.walks_file:
        raise error
    for part in source._graph.memory.unfollowed:
        if not part.has_results:
            raise UndecidedError(f"{part.reason}, and not all shapes that follow are declared", place=part.place)
    with internal_errors_as_ours():
        model = MemoryModel(source._explorer(), source._paths[0])
        model.take_worst_case()
        general = with_loops_proved(model)
    is_same = model.main is source._paths[0]
    return Memory(source if is_same else Program([model.main], source._target), general)
