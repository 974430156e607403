"""From a trace with all sizes free to the specs that a person would write: numbers, shared names and a batch."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ..analysis.paths.explorer import Path, PathExplorer, error_of
from ..analysis.paths.index_checks import size_guards
from ..analysis.rows.following import follow_rows
from ..analysis.rows.placement import RowCount
from ..graph.graph import Graph
from ..symbolic import Cond, Kind
from ..symbolic.sizes import of_atom
from ..symbolic.space import SizeSpace
from ..tracing.target import TraceTarget

# The traces that are spent on telling an `assert` from a branch whose other side works too.
_MOST_BRANCHES = 16
# A size that comes under one of these names keeps it.
_MEANINGS = ("batch", "nodes", "edges")
_EXAMPLE_CHANNELS, _EXAMPLE_SIZE = 3, 32
# The usual names of the axes beside the batch, by their number.
_AXES = {
    1: ["features"],
    2: ["seq", "features"],
    3: ["channels", "height", "width"],
    4: ["channels", "depth", "height", "width"],
}


class Slot(NamedTuple):
    """One input tensor. Each of its sizes is a name or a number."""

    name: str
    is_by_name: bool
    dtype: str
    sizes: tuple[str, ...]
    device: str

    @property
    def text(self) -> str:
        """The text of its `--input`, without spaces, so that no line breaks inside it."""
        spec = f"{self.dtype}[{','.join(self.sizes)}]" + ("" if self.device == "cpu" else f"@{self.device}")
        return f"{self.name}={spec}" if self.is_by_name else spec


@dataclass(frozen=True)
class Reading:
    """Inputs that work, and what tells how general they are."""

    slots: list[Slot]
    # Whether an input has an axis whose rows the model keeps apart, beside another one.
    has_batch: bool
    # How many sizes can be chosen, in spite of the equations that they must meet.
    freedom: int
    # Whether all inputs have that batch, on the same axis. Those that work only as they happen to broadcast do not.
    shares_batch: bool
    # Whether all results are single numbers, as a loss is, so that no rows can be followed.
    is_reduced: bool
    # Whether the sizes that came with a meaning are still free, and no input has one free size on two axes.
    is_natural: bool
    # How many conditions the sizes must meet.
    requirements: int
    # Whether lazy layers needed numbers, which we chose.
    has_examples: bool

    @property
    def texts(self) -> list[str]:
        return [slot.text for slot in self.slots]

    @property
    def simplicity(self) -> tuple[int, int]:
        """Greater for more free sizes, and then for fewer conditions on them."""
        return self.freedom, -self.requirements

    @property
    def pattern(self) -> str:
        """The texts without their numbers, which an edit of a layer's width changes."""
        return re.sub(r"(?<=[\[,])\d+", "", " ".join(self.texts))


def reading_of(
    slots: Sequence[Slot], explorer: PathExplorer, path: Path, build: Callable[[Sequence[str]], TraceTarget]
) -> Reading:
    """Put in the numbers and the shared names that a working path needs, and give the other sizes usual names."""
    meanings = _meanings(slots)
    numbers, examples = _settled_sizes(explorer, path), _lazy_examples(slots, path.graph)
    for choice in examples or [{}]:
        settled = _renamed(_renamed(slots, numbers), choice)
        narrower = path if settled == slots else PathExplorer(build([slot.text for slot in settled])).furthest_path()
        if error_of(narrower) is None:
            slots, path = settled, narrower
            break
    graph = path.graph
    batch = _batch_of(slots, graph)
    requirements = {guard.test for guard in size_guards(graph) if guard.kind is Kind.REQUIREMENT}
    freedom = len(graph.size_names) - sum(map(_is_equation, requirements))
    named = _renamed(slots, _usual_names(slots, batch))
    batch_axes = {slot.sizes.index(batch) if batch in slot.sizes else None for slot in slots if slot.sizes}
    shares_batch = batch is not None and len(batch_axes) == 1
    is_reduced = not any(value.layout.shape for value in graph.output_values.values())
    free = [[size for size in slot.sizes if not size.isdigit()] for slot in slots]
    is_natural = _meanings(slots) == meanings and all(len(set(sizes)) == len(sizes) for sizes in free)
    has_batch = batch is not None
    return Reading(named, has_batch, freedom, shares_batch, is_reduced, is_natural, len(requirements), bool(examples))


def _meanings(slots: Sequence[Slot]) -> set[str]:
    return {size for slot in slots for size in slot.sizes if size in _MEANINGS}


def _batch_of(slots: Sequence[Slot], graph: Graph) -> str | None:
    if meanings := _meanings(slots):
        return "batch" if "batch" in meanings else None
    longest = max(slots, key=lambda slot: len(slot.sizes))
    # The last axis holds features, but tokens have none.
    leading = longest.sizes if longest.dtype == "int64" and len(longest.sizes) > 1 else longest.sizes[:-1]
    return next((size for size in leading[:2] if _is_batch(graph, size)), None)


def _lazy_examples(slots: Sequence[Slot], graph: Graph) -> list[dict[str, str]]:
    """Numbers for the sizes from which lazy layers made their weights: usual ones, and those of the trace."""
    pinned = {
        symbol.name
        for condition in graph.size_conditions
        if condition.kind is Kind.PIN and condition.place.scope and condition.place.scope.type_name.startswith("Lazy")
        for symbol in condition.test.symbols
    }
    if not pinned:
        return []
    names = _usual_names(slots, None)
    usual = {size: str(_EXAMPLE_CHANNELS if names.get(size) == "channels" else _EXAMPLE_SIZE) for size in pinned}
    return [usual, {size: str(graph.size_witness[size]) for size in pinned}]


def usual_texts(slots: Sequence[Slot]) -> list[str]:
    """The inputs with usual names for their sizes, where no working trace says more of them."""
    return [slot.text for slot in _renamed(slots, _usual_names(slots, None))]


def _is_equation(test: object) -> bool:
    return isinstance(test, Cond) and test.kind == "eq" and "%" not in str(test)


def _renamed(slots: Sequence[Slot], names: Mapping[str, str]) -> list[Slot]:
    return [slot._replace(sizes=tuple(names.get(size, size) for size in slot.sizes)) for slot in slots]


def _settled_sizes(explorer: PathExplorer, path: Path) -> dict[str, str]:
    """For each size that has one working value, or must equal an earlier size, that number or name.

    A size of 1 that only broadcasts does not count as another value.
    """
    graph, tests = path.graph, _needed_tests(explorer, path)
    space, witness = SizeSpace(graph.symbols, graph.size_witness), graph.size_witness
    bound = {symbol.name for test in tests for symbol in test.symbols}
    settled: dict[str, str] = {}
    free: list[str] = []
    for name in [name for name in graph.size_names if name in bound]:
        size = of_atom(graph.symbols[name])
        if space.is_impossible(*tests, size != witness[name], size > 1):
            settled[name] = str(witness[name])
            continue
        for earlier in [earlier for earlier in free if witness[earlier] == witness[name]]:
            other = of_atom(graph.symbols[earlier])
            if space.is_impossible(*tests, size != other, size > 1, other > 1):
                settled[name] = earlier
                break
        else:
            free.append(name)
    return settled


def _needed_tests(explorer: PathExplorer, path: Path) -> list[Cond]:
    """The path's requirements, and those of its equations whose other side fails, or only broadcasts a size of 1."""
    conditions = path.graph.conditions
    tests = [guard.test for guard in size_guards(path.graph) if guard.kind is Kind.REQUIREMENT]
    branches = (
        index
        for index, condition in enumerate(conditions)
        if condition.kind is Kind.BRANCH and not condition.reads_values and condition.test.kind in ("eq", "and")
    )
    for index in islice(branches, _MOST_BRANCHES):
        test, other = conditions[index].test, explorer.other_side(path, index)
        if other is None or other.error is not None or _broadcasts(other.graph, path.graph, test):
            tests.append(test)
    return tests


def _broadcasts(other: Graph, main: Graph, test: Cond) -> bool:
    """Whether the other side of a test was reached by making one of its sizes 1."""
    return any(other.witness[size.name] == 1 and main.witness[size.name] != 1 for size in test.symbols)


def _is_batch(graph: Graph, size: str) -> bool:
    """Whether the model keeps the rows along a size apart, and no output has them only on a later axis."""
    if size not in graph.symbols or (count := RowCount(graph, size, {})).is_fixed:
        return False
    axes = [list(map(str, value.layout.shape)) for value in graph.output_values.values()]
    return all(size in shape[:2] for shape in axes if size in shape) and follow_rows(graph, count).mixing is None


def _usual_names(slots: Sequence[Slot], batch: str | None) -> dict[str, str]:
    """A name for each free size, from where it first stands. One that is taken gets its input's name in front."""
    names = {size: size for size in _meanings(slots)} | ({} if batch is None else {batch: "batch"})
    for slot in slots:
        sizes = [size for size in slot.sizes if size != batch]
        usual = _AXES.get(len(sizes)) or ["batch", *[f"axis{axis}" for axis in range(1, len(sizes))]]
        if batch not in slot.sizes and len(sizes) > 1 and not sizes[0].isdigit():
            usual = ["batch", *_AXES.get(len(sizes) - 1, usual[1:])]
        if usual[-1] == "features" and (slot.dtype in ("int64", "bool") or (len(sizes) > 1 and sizes[-2].isdigit())):
            usual = ["rows" if name == "seq" else "seq" if name == "features" else name for name in usual]
        for size, name in zip(sizes, usual):
            if not size.isdigit() and size not in names:
                names[size] = f"{slot.name.replace('.', '_')}_{name}" if name in names.values() else name
    return names
