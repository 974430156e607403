"""The peak of a function's live tensors: as a formula for each path, and as a number at given sizes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...core.memory_annotations import EAGER_CHECKPOINTS, SIZED_AS_EAGER
from ...core.trace_assumptions import OTHER_COUNTS
from ...graph.graph import Graph, show_sizes
from ...runtime import log
from ...runtime.errors import FailsAtSizesError, SizeError, UnsupportedOpError
from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Expr, Size, Substitution, Symbol, UndecidedError, bounds, maximum, minimum, symbols_of
from ...symbolic.bounds import linear_in
from ...symbolic.facts import Facts
from ...symbolic.multiples import Multiples
from ...symbolic.partitions import Partition, even_shares, lopsided_shares, partitions_in
from ...symbolic.sizes import atoms_of, terms_of
from ...symbolic.substitution import satisfies
from ..paths.audit import audit
from ..paths.explorer import Path, PathExplorer
from ..paths.guards import values_from_sizes
from ..paths.induction import longer_working_path
from ..paths.search import explore_all
from .device_buffers import DeviceBuffers
from .lifetimes import Buffer, buffers_of, limiting_devices
from .peaks import flattened, peak_cases
from .skipped_rounds import with_skipped_rounds
from .worst_case import typical_sizes, worst_case

_MAX_RELAYOUTS = 8
# Stands for the end of a range that has none.
_NO_LIMIT = 1 << 40
# Remainders of counts are followed through a whole period for divisors up to this.
_PERIOD = 64
# A function like `audit`.
Audit = Callable[[PathExplorer, Path, bool], bool]


class _LargestCountError(UndecidedError):
    """No path with the largest value of a count works at the sizes asked for."""


class NoValuesError(SizeError):
    """A path that values choose is not taken at these sizes, whatever the values are."""


class PathMemory:
    """The buffers of one path, and their peak for all the sizes that take it."""

    def __init__(self, graph: Graph, layouts_at: Mapping[str, int]) -> None:
        # The models take some milliseconds to import, and a trace or a check needs none of them.
        from ...hardware.scratch import scratch_of

        self.graph, self.layouts_at = graph, layouts_at
        scratch = scratch_of(graph, layouts_at)
        self.scratch, self.layout_choices = scratch.nbytes, scratch.layout_choices
        self.buffers = buffers_of(graph, scratch.nbytes)
        if graph.repeats:
            self.buffers = with_skipped_rounds(graph, self.buffers)
        self.devices = limiting_devices(graph, self.buffers)

    @property
    def has_compiled_code(self) -> bool:
        """Whether code under `torch.compile` stands in this path as eager code."""
        return SIZED_AS_EAGER in self.graph.memory.assumptions

    def with_buffers(self, buffers: list[Buffer]) -> PathMemory:
        """The same path, where buffers have other sizes than the modelled ones."""
        other = PathMemory(self.graph, self.layouts_at)
        other.buffers = buffers
        return other

    @cached_property
    def by_device(self) -> dict[str, DeviceBuffers]:
        """For each device that has a buffer."""
        groups: dict[str, list[Buffer]] = {}
        for buffer in self.buffers:
            groups.setdefault(str(buffer.device), []).append(buffer)
        return {device: DeviceBuffers(self.graph, device, buffers) for device, buffers in groups.items()}

    def on_device(self, device: str) -> DeviceBuffers:
        return self.by_device.get(device) or DeviceBuffers(self.graph, device, [])

    @cached_property
    def cases(self) -> list[Size]:
        """Formulas of which the largest is the peak of the fullest device."""
        return [case for cases in self._cases_by_device.values() for case in cases]

    @cached_property
    def _cases_by_device(self) -> dict[str, list[Size]]:
        return {name: peak_cases(self.on_device(name).buffers) for name in self.devices}

    def fullest_device(self, sizes: Mapping[str, int]) -> str:
        """The one among `devices` whose peak is the highest."""
        if len(self.devices) == 1:
            return self.devices[0]
        return max(self.devices, key=lambda name: max(map(Substitution(sizes), self._cases_by_device[name])))

    @cached_property
    def short_cases(self) -> list[Size]:
        """As `cases`, but right only for sizes that meet the path's conditions."""
        facts = Facts()
        for condition in self.graph.size_conditions:
            facts.add(condition.test)
        multiples = Multiples(self.graph.symbols.values(), facts)
        if not multiples.steps:
            return flattened(self.cases)
        in_steps = [replace(buffer, nbytes=multiples.in_steps(buffer.nbytes)) for buffer in self.buffers]
        counted = [case for name in self.devices for case in peak_cases(one for one in in_steps if one.device == name)]
        return [multiples.from_steps(case) for case in flattened(counted)]

    def peak_at(self, sizes: Mapping[str, int]) -> Peak:
        """The sizes are taken to lie on this path."""
        if not self.graph.value_ranges:
            peak = self._evaluate(sizes)
            return Peak(self, sizes, peak, peak)
        sizes = {**values_from_sizes(self.graph, self._in_buffers, sizes), **sizes}
        ranges = {name: each for name, each in self._value_ranges.items() if name not in sizes}
        lows, highs = dict(sizes), dict(sizes)
        for name, (low, high) in ranges.items():
            lows[name] = Substitution(lows)(low)
            highs[name] = Substitution(highs)(high)
            if lows[name] > highs[name]:
                # An earlier value may leave the most room at its least, as the start of a slice does.
                highs[name] = _limit_at(high, lows, highs[name])
            if lows[name] > highs[name]:
                raise NoValuesError(f"no values of the tensors take this path at {show_sizes(sizes)}")
        counts = {name for name in ranges if lows[name] >= 0}
        partitions = [partition for partition in self._partitions if counts.issuperset(partition.parts)]
        worst, shared = self._worst_shares(partitions, lows, highs), dict[str, int]()
        for partition in partitions:
            shared |= even_shares(partition.parts, Substitution(sizes)(partition.total))
        least, most = self._if_possible(lows | shared), self._evaluate(worst)
        # The peak nearly always rises with a count. It falls with the start of a slice, as in `x[start:]`.
        for name in [name for name in self._not_rising if name in ranges and name not in shared]:
            for value in self._candidates(name, lows[name], highs[name]):
                moved = worst | {name: value}
                for trial in moved, self._with_room_filled(moved, name, ranges.keys() - shared.keys()):
                    if (peak := self._if_possible(trial)) > most:
                        most, worst = peak, trial
        for name in [name for name in ranges if abs(worst[name]) >= _NO_LIMIT]:
            if self._evaluate(worst | {name: 2 * worst[name]}) > most:
                raise SizeError(f"values decide {name}, and nothing limits it; give it as you give a size")
        zeros = {name: min(max(lows[name], 0), highs[name]) for name in ranges}
        return Peak(self, worst, min(least, most, self._if_possible(lows | zeros | shared)), most)

    def _with_room_filled(self, sizes: Mapping[str, int], moved: str, free: set[str]) -> dict[str, int]:
        """The sizes, with the `free` counts that `moved` limits at their most, as that of a mask of `x[start:]`."""
        filled, changed = dict(sizes), {moved}
        for name, (_, high) in self._value_ranges.items():
            if name in free and any(symbol.name in changed for symbol in symbols_of(high)):
                filled[name] = _limit_at(high, filled, filled[name])
                changed.add(name)
        return filled

    @cached_property
    def _in_buffers(self) -> list[str]:
        """The symbols that values decide and that the peak depends on."""
        return sorted({symbol.name for case in self.cases for symbol in symbols_of(case) if symbol.from_data})

    @cached_property
    def _partitions(self) -> list[Partition]:
        return partitions_in(condition.test for condition in self.graph.conditions)

    def _worst_shares(
        self, partitions: Sequence[Partition], lows: Mapping[str, int], highs: dict[str, int]
    ) -> dict[str, int]:
        """Counts with a fixed sum cannot all be at their most. The peak is convex in them, so one gets all it can."""
        choices = [lopsided_shares(each.parts, Substitution(highs)(each.total), lows, highs) for each in partitions]
        worst = highs | {name: share for shares in choices for name, share in shares[0].items()}
        for shares in choices:
            worst = max([worst | share for share in shares], key=self._evaluate)
        return worst

    def peaks_beside(self, peak: Peak, exceptions: Sequence[Cond]) -> Iterator[Peak]:
        """At values next to those of `peak` that meet a layout choice which those break.

        A batch that is cut to one less than its length is copied by `reshape`, and the whole batch is not.
        """
        names = {symbol.name for choice in exceptions for symbol in choice.symbols if symbol.from_data}
        lengths = {size - 1 for size in peak.sizes.values()}
        for name in sorted(names & self._value_ranges.keys()):
            low, high = map(Substitution(peak.sizes), self._value_ranges[name])
            # A slice's bound may lie far past the end, or count from it.
            for value in sorted({peak.sizes[name] + 1, -1, *lengths}):
                sizes = {**peak.sizes, name: value}
                at_sizes = Substitution(sizes)
                is_on_path = low <= value <= high and all(
                    at_sizes(condition.test) is not False for condition in self.graph.conditions
                )
                if is_on_path and any(at_sizes(choice) is True for choice in exceptions):
                    yield Peak(self, sizes, peak.least, self._evaluate(sizes))

    def _candidates(self, name: str, low: int, high: int) -> Iterable[int]:
        """Where the peak may be highest: at an end of the range, at 0, or near them if a remainder is taken."""
        ends = low, min(max(low, 0), high)
        if name not in self._in_remainders:
            return ends
        near = {end + step for end in (*ends, high) for step in range(-_PERIOD, _PERIOD + 1)}
        return sorted(value for value in near if low <= value <= high)

    @cached_property
    def _in_remainders(self) -> set[str]:
        """The symbols that values decide and that sizes go up and down with, as `count % 3` does."""
        names, waiting = set[str](), list({buffer.nbytes: None for buffer in self.buffers})
        while waiting:
            for atom in atoms_of(waiting.pop()):
                if atom.kind == "mod":
                    names.update(symbol.name for symbol in atom.symbols if symbol.from_data)
                waiting += [arg for arg in atom.args if isinstance(arg, Expr)]
        return names

    @cached_property
    def _value_ranges(self) -> dict[str, tuple[Size, Size]]:
        """The least and the most of each symbol that values decide, on this path."""
        facts = Facts()
        for condition in self.graph.conditions:
            # A sum would replace one of its parts, whose own range would be lost.
            if not partitions_in([condition.test]):
                facts.add(condition.test)
        ranges = {}
        for name, (low, high) in self.graph.value_ranges.items():
            # One that equals another symbol is still free as far as its own range goes.
            least, most = bounds(facts.narrowed(self.graph.symbols[name]))
            lows: list[Size] = [int(max(least, -_NO_LIMIT))] if low is None or least > bounds(low)[0] else []
            highs: list[Size] = [int(min(most, _NO_LIMIT))] if high is None or most < bounds(high)[1] else []
            equal = list(_sizes_equal_to(self.graph.symbols[name], self.graph))
            ranges[name] = (
                maximum(*lows, *equal, *([] if low is None else [low])),
                minimum(*highs, *equal, *([] if high is None else [high])),
            )
        return ranges

    @cached_property
    def _not_rising(self) -> list[str]:
        """The symbols that values decide and that the peak need not rise with."""
        found: dict[str, None] = {}
        limits = [high for _, high in self._value_ranges.values()]
        for size in dict.fromkeys([*(buffer.nbytes for buffer in self.buffers), *limits]):
            for monomial, factor in terms_of(size):
                atoms = [atom for atom in monomial if factor < 0 or not isinstance(atom, Symbol)]
                found |= {symbol.name: None for atom in atoms for symbol in atom.symbols if symbol.from_data}
        return sorted(found)

    def live_bytes(self, step: int, sizes: Mapping[str, int]) -> int:
        """Just before a call."""
        at_sizes = Substitution(self.peak_at(sizes).sizes)
        return sum(at_sizes(buffer.nbytes) for buffer in self.buffers if buffer.born < step < buffer.freed)

    def _if_possible(self, sizes: Mapping[str, int]) -> int:
        """0 for values inside their ranges that yet make a divisor 0, and so do not take this path."""
        try:
            return self._evaluate(sizes)
        except ZeroDivisionError:
            return 0

    def _evaluate(self, sizes: Mapping[str, int]) -> int:
        peak: int = max(map(Substitution(sizes), self.cases))
        return peak


def _sizes_equal_to(value: Symbol, graph: Graph) -> Iterator[Size]:
    """The formulas in the free sizes that a value equals on a path, as after `if len(x[mask]) == len(y)`."""
    for condition in graph.conditions:
        test = condition.test
        if test.kind == "eq" and value in test.symbols and (parts := linear_in(test.args[0], value)):
            slope, rest = parts
            if type(slope) is int and abs(slope) == 1 and not any(symbol.from_data for symbol in symbols_of(rest)):
                yield -slope * rest


def _limit_at(limit: Size, sizes: Mapping[str, int], otherwise: int) -> int:
    """The end of a range at these sizes, or `otherwise` if they make a divisor 0."""
    try:
        value: int = Substitution(sizes)(limit)
    except ZeroDivisionError:
        return otherwise
    return value


@dataclass(slots=True)
class Peak:
    """A path's peak at given sizes. Where values decide some, it has a range, and `sizes` has those at their most."""

    path: PathMemory
    sizes: Mapping[str, int]
    least: int
    most: int
    # The peaks of the other paths that values choose between. None is higher.
    alternatives: Sequence[Peak] = ()
    # Why this is the peak of eager code, if the code is compiled.
    why_eager: str | None = None


class MemoryModel:
    """The memory of a function on all its paths. They are traced as sizes on them are asked about."""

    def __init__(self, explorer: PathExplorer, main: Path) -> None:
        self.explorer, self.main = explorer, main
        self.by_path: WeakKeyDictionary[Path, PathMemory] = WeakKeyDictionary()
        # Paths for the same sizes as `main`, on the other sides of branches on values.
        self.alternatives: Sequence[Path] = ()
        self.value_branches: Sequence[SourceLocation] = ()
        # As `alternatives`, for the paths that other sizes take.
        self._other_sides: WeakKeyDictionary[Path, list[Path]] = WeakKeyDictionary()

    def take_worst_case(self) -> None:
        """Make `main` the path on which values take the most memory. Raises if nothing limits that."""
        found = worst_case(self.explorer, self.main, self)
        self.main, *self.alternatives = found.paths
        self.value_branches = found.branches
        for path in found.paths:
            self._require_bounded(path)

    def _require_bounded(self, path: Path) -> None:
        for branch in path.value_branches.values():
            if branch.endless_rounds is not None:
                *_, before, after = (self.live_bytes(path, step, typical_sizes(path)) for step in branch.endless_rounds)
                if after > before:
                    reason = "values decide how often this loop goes round, and each round keeps more memory"
                    raise UndecidedError(reason, place=branch.place)

    def on(self, path: Path) -> PathMemory:
        memory = self.by_path.get(path)
        if memory is None:
            memory = self.by_path[path] = PathMemory(path.graph, path.layouts_at)
        return memory

    def peak_at(self, sizes: Mapping[str, int]) -> Peak:
        """The highest among the paths that values choose between, with Inductor's schedules for compiled code."""
        peak = self.eager_peak_at(sizes)
        return self._compiled(peak, sizes) if peak.path.has_compiled_code else peak

    def _compiled(self, eager: Peak, sizes: Mapping[str, int]) -> Peak:
        """The peak on the same path with schedules, or else `eager` with the reason."""
        if not self.explorer.can_trace:
            return replace(eager, why_eager="a saved program cannot be compiled; name its model")
        start = next((path for path, memory in self.by_path.items() if memory is eager.path), self.main)
        path = self.explorer.compiled(start, {name: sizes[name] for name in start.graph.size_names})
        notes, error = path.graph.memory, path.error
        if error is None and notes.compiled_regions and EAGER_CHECKPOINTS not in notes.assumptions:
            try:
                return self.on(path).peak_at({name: sizes[name] for name in sizes.keys() & path.graph.symbols})
            except SizeError as unbounded:
                error = unbounded
        if error is None or notes.left_eager:
            return replace(eager, why_eager=notes.left_eager)
        log.debug(__name__, "the trace with schedules failed: %s", "".join(traceback.format_exception(error)))
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        return replace(eager, why_eager=f"the code cannot be traced as it runs when it is compiled ({summary})")

    def eager_peak_at(self, sizes: Mapping[str, int]) -> Peak:
        """As `peak_at`, with compiled code sized as eager code."""
        try:
            return self._highest(self._paths_at(sizes), sizes)
        except (NoValuesError, FailsAtSizesError, _LargestCountError):
            if not self.explorer.can_trace or not self.value_branches:
                raise
            # At these sizes, values may take sides that were not tried together, or that fail at typical sizes, and
            # a count may have another largest value.
            start = self.explorer.working_at({name: sizes[name] for name in self.main.graph.size_names})
            if start is None:
                raise
            return self._highest(worst_case(self.explorer, start, self).paths, sizes)

    def detailed_peak_at(self, sizes: Mapping[str, int]) -> Peak:
        """As `peak_at`, for a breakdown. A subclass may take more trouble over that than over a step of a search."""
        return self.peak_at(sizes)

    def _paths_at(self, sizes: Mapping[str, int]) -> list[Path]:
        """The paths that values choose between, with those at branches that only such sizes lead to."""
        paths = [self.main, *self.alternatives]
        if not self.explorer.can_trace:
            return paths
        tried = {site for path in paths for site in path.value_branches}
        for start in [self.main, *self.alternatives]:
            try:
                path = self.explorer.covering(start, sizes)
            except FailsAtSizesError:
                continue
            if tried.issuperset(path.value_branches):
                continue
            if path not in self._other_sides:
                found = worst_case(self.explorer, path, self).paths
                for side in found:
                    self._require_bounded(side)
                self._other_sides[path] = [side for side in found if side is not path]
            paths += self._other_sides[path]
        return paths

    def most_bytes(self, path: Path, sizes: Mapping[str, int]) -> int:
        """The peak of the path that these sizes take, setting out from `path`."""
        return self._peak_from(path, sizes).most

    def live_bytes(self, path: Path, step: int, sizes: Mapping[str, int]) -> int:
        """Just before one of the path's calls."""
        return self.on(path).live_bytes(step, sizes)

    def _highest(self, paths: Sequence[Path], sizes: Mapping[str, int]) -> Peak:
        peaks, errors, sized = [], [], []
        for path in paths:
            try:
                peaks.append(self._peak_from(path, sizes))
                sized.append(path)
            except (NoValuesError, FailsAtSizesError) as error:
                errors.append(error)
        if not peaks:
            raise errors[0]
        if self.explorer.can_trace:
            _require_largest_counts(sized)
        if len(peaks) == 1:
            return peaks[0]
        highest, *alternatives = sorted(peaks, key=lambda each: -each.most)
        return replace(highest, least=min(peak.least for peak in peaks), alternatives=alternatives)

    def _peak_from(self, start: Path, sizes: Mapping[str, int]) -> Peak:
        """On the path that these sizes take, with the copies and kernels that eager takes at them."""
        path = self.explorer.covering(start, sizes)
        peak = self.on(path).peak_at(sizes)
        in_between: list[Peak] = []
        for _ in range(_MAX_RELAYOUTS if self.explorer.can_trace else 0):
            at_peak = Substitution(peak.sizes)
            exceptions = [choice for choice in peak.path.layout_choices if satisfies(at_peak, ~choice)]
            if not exceptions:
                break
            log.debug(__name__, "restart: the sizes %s break %d layout choices", peak.sizes, len(exceptions))
            in_between += [
                nearby for nearby in peak.path.peaks_beside(peak, exceptions) if sizes.items() <= nearby.sizes.items()
            ]
            path = self.explorer.covering(self.explorer.laid_out(path, peak.sizes, exceptions), sizes)
            peak = self.on(path).peak_at(sizes)
        if path.graph.value_ranges:
            _require_no_guessed_integer(path)
        return replace(max([peak, *in_between], key=lambda each: each.most), least=peak.least)


def _require_largest_counts(sized: Sequence[Path]) -> None:
    """Refuse a peak from a small count where the largest one fails, since one in between may work and take more."""
    counts = [(site, branch) for path in sized for site, branch in path.value_branches.items() if branch.is_count]
    at_largest = {
        site
        for path in sized
        for site, branch in path.value_branches.items()
        if branch.taken and not any(path.sides.get((site, count)) for count in OTHER_COUNTS)
    }
    for site, branch in counts:
        if site not in at_largest:
            reason = "a count becomes a Python number here, and the model fails at its largest value"
            raise _LargestCountError(f"{reason}; give the input an `example`", place=branch.place)


def _require_no_guessed_integer(path: Path) -> None:
    """A float that Python insisted on is most often logged, and an integer most often counts something."""
    for guess in path.guessed_numbers:
        is_integer = not guess.test.kind.startswith("real")
        has_a_limit = any(branch.place == guess.place for branch in path.value_branches.values())
        if is_integer and not has_a_limit:
            reason = "a tensor's value becomes a Python number here, and nothing limits it"
            raise UndecidedError(f"{reason}; give the input an `example`", place=guess.place)


def audited_path(explorer: PathExplorer, agrees: Audit = audit) -> Path:
    """The first path that works, once plain numbers are seen to take it too."""
    explorer.track_hashed_sizes()
    while True:
        path = _working_path(explorer)
        if agrees(explorer, path, False):
            return path


def _working_path(explorer: PathExplorer) -> Path:
    """The quick search may miss one that needs another value for a pinned size, or turns at many branches."""
    try:
        return explorer.first_working()
    except (UndecidedError, UnsupportedOpError):
        raise
    except Exception as error:
        explored = explore_all(explorer)
        working = next((path for path in explored.paths if path.error is None), None)
        working = working or longer_working_path(explorer, explored.paths)
        if working is not None:
            return working
        if explored.gaps:
            message = f"the model fails at the sizes that were tried ({error}). Nothing is known for {explored.gaps[0]}"
            raise UndecidedError(message) from error
        raise
