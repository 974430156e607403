"""Values on demand: what a trace does when the model asks for the contents of a tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ..core.dataflow import Slice, slice_of
from ..core.dtypes import BOOL, COMPLEX, FLOAT, int32, int64
from ..core.layout import Layout
from ..core.tape import Node, Source, Storage, Value, next_serial
from ..core.trace_assumptions import TraceAssumptions
from ..core.trees import leaves
from ..symbolic import Assumptions, Dim, Symbol, Term, UndecidedError, reals
from ..symbolic.scope import Decider
from ..symbolic.sizes import of_atom
from . import transfers
from .analysis import RangeAnalysis
from .float_formulas import RangesWithLiterals, float_formula
from .ranges import UNKNOWN

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class ConstantFolder(Protocol):
    """Computes a small part of a trace for real. That takes an executor, so a front end hands one in."""

    def compute(
        self,
        part: Slice,
        values: Sequence[Value],
        sizes: Mapping[str, int | float],
        *,
        numbers: dict[Storage, NDArray[np.uint8]] | None = None,
        most_bytes: int | None = None,
    ) -> list[NDArray[Any]] | None:
        """The tensors as NumPy arrays, or None if they are too costly or cannot be computed.

        `numbers` receives the bytes of the single numbers that were computed on the way.
        """

    def storage_bytes(self, part: Slice, storage: Storage) -> NDArray[np.uint8]:
        """The contents of a storage that was filled outside the trace."""


@dataclass(frozen=True, eq=False)
class ComputedSource(Source):
    """What a storage of another trace held before the call with the serial number `before`."""

    storage: Storage
    before: int
    folder: ConstantFolder

    def read(self) -> NDArray[np.uint8]:
        return self.folder.storage_bytes(slice_of([self.storage], self.before), self.storage)


def source_of(storage: Storage, folder: ConstantFolder) -> Source | None:
    """The present contents of a storage from another trace, to be computed if they are ever needed."""
    if not storage.known:
        return None
    return ComputedSource(storage, next_serial(), folder) if storage.history else storage.source


@dataclass(frozen=True)
class WitnessArrays:
    """Arrays at the witness. `is_constant` says that no size or example had a part in them."""

    arrays: list[NDArray[Any]]
    is_constant: bool
    # Whether they follow from a number that the trace had to guess, and so are a guess themselves.
    is_guess: bool = False
    # The sizes and numbers that have a part in them or in their shapes.
    symbol_names: Set[str] = frozenset()
    # Whether they come from an example that has values only for its own sizes.
    needs_example_sizes: bool = False


def contents_of(values: Sequence[Value], decider: Decider, folder: ConstantFolder) -> WitnessArrays | None:
    """None if they depend on data that the trace does not have, or take too long to compute."""
    if not all(value.storage.known for value in values):
        return None
    if isinstance(decider, TraceAssumptions):
        decider.note_contents_read(values)
    part = slice_of([value.storage for value in values], next_serial())
    names = part.symbol_names.union(*[{symbol.name for symbol in value.layout.symbols} for value in values])
    sizes: Mapping[str, int | float] = {}
    if isinstance(decider, Assumptions):
        for node in part.nodes:
            for leaf in leaves((node.call.args, node.call.kwargs)):
                if isinstance(leaf, Layout | Term):
                    decider.declare(leaf.symbols)
        sizes = decider.witness
    fits_examples = all(source.example_sizes.items() <= sizes.items() for source in part.sources)
    if not names <= sizes.keys() or not fits_examples:
        return None
    is_constant = not names and all(source.is_literal for source in part.sources)
    numbers: dict[Storage, NDArray[np.uint8]] = {}
    arrays = folder.compute(part, values, sizes, numbers=numbers)
    if is_constant and decider.records:
        serials = {node.serial for node in part.nodes}
        for storage, data in numbers.items():
            if storage.history and (last := storage.history[-1].serial) in serials:
                decider.memo[storage, last] = data
    is_guess = isinstance(decider, Assumptions) and any(
        decider.symbols[name].from_data and name not in decider.computed for name in names
    )
    needs_sizes = any(source.example_sizes for source in part.sources)
    return None if arrays is None else WitnessArrays(arrays, is_constant, is_guess, names, needs_sizes)


def _kept_number(value: Value, decider: Decider) -> complex | None:
    """A constant that was computed along with another. One list operator advances all of an optimizer's counts."""
    storage, layout = value.storage, value.layout
    if not storage.known or not storage.history or layout.conj or layout.neg:
        return None
    data = decider.memo.get((storage, storage.history[-1].serial))
    if data is None or len(data) != layout.dtype.itemsize:
        return None
    number: complex = data.view(layout.dtype.name).item()
    return number


def read_number(node: Node, decider: Decider, folder: ConstantFolder) -> complex | Term | None:
    """The result of `.item()`: a constant, or else a symbol that `run` binds. A bool is a value branch."""
    (result,) = node.outputs
    if isinstance(decider, TraceAssumptions) and (real := decider.real_results()) is not None:
        return real[0].item()  # type: ignore[no-any-return]
    analysis, is_element = _analysis_for(node, decider), node.call.operator.values is transfers.same
    if is_element and (kept := _kept_number(node.inputs[0], decider)) is not None:
        return kept
    # Sizes that pass through a tensor, as in `torch.tensor([height - 4]) // 2`, come out as formulas again.
    is_wide = result.dtype in (int32, int64)
    if is_wide and result.storage.known and (formula := analysis.results(node)[0].formula) is not None:
        return formula
    is_followed = is_element and result.storage.known and result.storage.tape is not None
    if is_followed and isinstance(formula := float_formula(analysis, analysis.use(node.inputs[0], node)), Term):
        return formula
    contents = contents_of([result], decider, folder)
    number = None if contents is None else contents.arrays[0].item()
    category = result.layout.dtype.category
    if contents is not None and (contents.is_constant or not decider.records):
        return number
    if category == COMPLEX:
        raise UndecidedError("a complex value that depends on the data cannot be traced as a Python number")
    if category == BOOL and not decider.records:
        raise UndecidedError("this tensor holds no data to branch on; inside mt.trace or mt.check one side is assumed")
    limits = UNKNOWN if category == FLOAT else analysis.results(node)[0]
    if isinstance(limits.constant, int):
        return bool(limits.constant) if category == BOOL else limits.constant
    # An element that is read again, with no write in between, gets the same symbol.
    element = analysis.use(node.inputs[0], node) if is_element and result.storage.tape is not None else None
    earlier = decider.memo.get(element)
    unknown = earlier or decider.new_symbol(limits.low, limits.high)
    node.call.binds = (unknown,)
    if element is not None:
        decider.memo[element] = unknown
    term = reals.of_symbol(unknown) if category == FLOAT else of_atom(unknown)
    if isinstance(decider, Assumptions) and earlier is None:
        if contents is not None and number is not None:
            decider.observe(unknown.name, int(number) if category == BOOL else number, not contents.is_guess)
            if category != FLOAT:
                _note_if_from_examples(unknown.name, contents, decider)
        elif category == BOOL:
            decider.observe(unknown.name, int(_is_true_when_unknown(node, analysis)), computed=False)
        elif category == FLOAT:
            # This only picks the side that one trace takes at a branch. The number itself stays a symbol.
            decider.observe(unknown.name, decider.steering.witness.get(unknown.name, 0.5), computed=False)
    return decider.branch(term >= 1) if category == BOOL else term


def _note_if_from_examples(name: str, contents: WitnessArrays, decider: Decider, own: Sequence[Symbol] = ()) -> None:
    """Note a symbol whose value no free size has a part in."""
    if isinstance(decider, TraceAssumptions):
        others = contents.symbol_names - {symbol.name for symbol in own}
        if others <= decider.from_examples and not contents.needs_example_sizes:
            decider.from_examples.add(name)


def _analysis_for(node: Node, decider: Decider) -> RangeAnalysis:
    """The analysis of the call's trace, which lasts as long as the trace's assumptions do."""
    tape = node.outputs[0].storage.tape
    if tape is None:
        return RangeAnalysis([])
    analysis: RangeAnalysis = decider.memo.setdefault(RangeAnalysis, RangesWithLiterals(tape))
    return analysis


def _is_true_when_unknown(reading: Node, analysis: RangeAnalysis) -> bool:
    """Guess the uneventful answer for a bool: checks that everything is in order pass, and others find nothing."""
    use, is_negated = analysis.use(reading.inputs[0], reading), False
    while use.writer is not None and use.transfer in (transfers.same, transfers.opposite, transfers.inverted):
        is_negated ^= use.transfer is not transfers.same
        use = analysis.use(use.writer.inputs[0], use.writer)
    return (use.transfer is transfers.all_true) != is_negated


def read_sizes(node: Node, decider: Decider, folder: ConstantFolder) -> None:
    """Limit the sizes that values decide, and give them to the witness where the values can be computed."""
    if not isinstance(decider, Assumptions):
        return
    found = _analysis_for(node, decider).results(node)[0]
    if found.longest is not None:
        (decider.equate if found.is_longest else decider.limit)(node.call.binds[0], found.longest)
    mask = node.inputs[0] if node.call.operator.values is transfers.coordinates else only_mask(node)
    if mask is not None:
        # A mask that is used again, with no write in between, selects as many elements.
        count, key = node.call.binds[0], ("count", _analysis_for(node, decider).use(mask, node))
        if (earlier := decider.memo.setdefault(key, count)) is not count:
            decider.equate(count, of_atom(earlier))
    real = decider.real_results() if isinstance(decider, TraceAssumptions) else None
    contents = contents_of(node.outputs, decider, folder) if real is None else WitnessArrays(real, is_constant=False)
    if contents is None:
        if (mask := only_mask(node)) is not None and not mask.layout.symbols:
            selected = constant_array(mask, decider, folder)
            if selected is not None:
                decider.observe(node.call.binds[0].name, int(selected.sum()), computed=True)
        return
    # A count that examples and constants settle is the same at all sizes. Any other is traced as a guess.
    is_settled = contents.symbol_names <= decider.computed | {symbol.name for symbol in node.call.binds}
    for value, array in zip(node.outputs, contents.arrays):
        for size, actual in zip(value.layout.shape, array.shape):
            if isinstance(size, Dim) and size.symbol in node.call.binds:
                decider.observe(size.name, actual, is_settled)
                if real is None:
                    _note_if_from_examples(size.name, contents, decider, node.call.binds)
                if real is not None:
                    decider.facts.add(size == actual)


def only_mask(node: Node) -> Value | None:
    """The mask that alone decides how much a call selects, whatever it selects from."""
    masks = [value for value in node.inputs[1:] if value.dtype == "bool"]
    if len(masks) != 1:
        return None
    is_whole = node.operator == "masked_select" and (masks[0].layout.numel == node.inputs[0].layout.numel) is True
    return masks[0] if node.operator == "index.Tensor" or is_whole else None


def constant_array(value: Value, decider: Decider, folder: ConstantFolder) -> NDArray[Any] | None:
    """The contents as a NumPy array if nothing needs to be assumed for that, else None."""
    contents = contents_of([value], decider, folder)
    return contents.arrays[0] if contents and (contents.is_constant or not decider.records) else None
