"""The recorder of a dry run, in which every number and every size is plain."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ...analysis.memory.cost import at_sizes
from ...core.calls import find_roles
from ...core.operators import Operator, Returns
from ...core.tape import Call, Node, Storage, Value, next_serial
from ...core.traits import Lookup
from ...executors.folding import CONSTANT_FOLDER
from ...runtime.errors import ArgumentError, Operand, OperatorError, OutOfRangeError
from ...runtime.locations import SourceLocation, frames_outward, is_own_file, user_frame
from ...symbolic import Assumptions, Substitution, UndecidedError
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import Recorder
from .assertions import passing_answer
from .contents import MADE_UP_NUMBER, Contents


class MadeUpReading(NamedTuple):
    """When the script got a made-up value, and the `id` of the frame that asked."""

    position: int
    frame: int


class ScriptRecorder(Recorder):
    """Where a trace would make a symbol for a value, this one gives the script a number."""

    tape: list[Node]

    def __init__(self) -> None:
        super().__init__([], Assumptions(self.place), CONSTANT_FOLDER)
        self.contents = Contents(self.tape)
        self.last_made_up: MadeUpReading | None = None
        # By the user's file: the instructions that were running when a made-up value was read.
        self.made_up_readings: defaultdict[str, set[tuple[CodeType, int]]] = defaultdict(set)
        # The lines at which made-up values chose a side, and those at which they chose a size.
        self.made_up_branches: dict[str, SourceLocation] = {}
        self.made_up_sizes: dict[str, SourceLocation] = {}
        # The lines at which a size could not be computed, and is taken at its largest.
        self.largest_sizes: dict[str, SourceLocation] = {}
        # The position of the last call in which made-up values selected no element.
        self.last_made_up_nothing: int | None = None
        # Runs after each of eager's kernels, and may raise in its place.
        self.after_call: Callable[[], None] = lambda: None
        self._fused_depth = 0
        # Tensors that are to live exactly as long as a storage does.
        self.companions: dict[Storage, list[object]] = {}

    def release_companions(self) -> None:
        """Let go of those whose storage was freed since the last call."""
        for storage in list(self.tape[-1].frees or ()):
            self.companions.pop(storage, None)

    def dispatch(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any] | None, adapter: TensorAdapter
    ) -> Any:
        if self.companions:
            self.release_companions()
        result = super().dispatch(operator, args, kwargs, adapter)
        if not self._fused_depth and not self.has_draft:
            self.after_call()
        return result

    @contextmanager
    def fused(self) -> Iterator[None]:
        self._fused_depth += 1
        try:
            with super().fused():
                yield
        finally:
            self._fused_depth -= 1
        if self.tape and not self._fused_depth and not self.has_draft:
            self.after_call()

    def take_back(self, position: int) -> list[Node]:
        """The tensors that outlive these calls keep the values that they gave them."""
        with self.contents.overlooking():
            return super().take_back(position)

    def append(self, node: Node) -> None:
        if self.companions:
            self.release_companions()
        with self.contents.overlooking():
            super().append(node)
        self.after_call()

    def exact_array(self, value: Value) -> NDArray[Any] | None:
        array = self.contents.array(value) if self.contents.is_exact(value) else None
        # Computing it may have turned out to cost too much.
        return array if self.contents.is_exact(value) else None

    def likely_array(self, value: Value) -> NDArray[Any] | None:
        array = self.contents.array(value)
        # Integers that could not be computed are zeros.
        return array if self.contents.is_exact(value) or array.any() else None

    def read(self, value: Value) -> NDArray[Any]:
        """A tensor's values, for the script."""
        array = self.contents.array(value)
        if not self.contents.is_exact(value):
            self._note_made_up(user_frame(sys._getframe()))
        return array

    def _note_made_up(self, frame: FrameType | None) -> None:
        self.last_made_up = MadeUpReading(len(self.tape), id(frame))
        for caller in frames_outward(frame):
            if is_own_file(caller.f_code.co_filename):
                self.made_up_readings[caller.f_code.co_filename].add((caller.f_code, caller.f_lasti))

    def note_made_up_branch(self) -> None:
        self._note_place(self.made_up_branches)

    def _note_place(self, places: dict[str, SourceLocation]) -> None:
        place = self.place()
        places.setdefault(place.position, place)

    def _resolve(
        self,
        key: tuple[Any, ...],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Value],
        adapter: TensorAdapter,
    ) -> Call:
        call = super()._resolve(key, args, kwargs, inputs, adapter)
        if not call.binds:
            return call
        outputs = [Value(layout, Storage(layout.storage_bytes, None)) for layout in call.layouts]
        sizes = self.contents.decided_sizes(Node(call, inputs, outputs, next_serial(), None, 0, None))
        deciding = [value for value in inputs if not value.dtype.is_inexact] or inputs
        if sizes is None or any(symbol.name not in sizes for symbol in call.binds):
            sizes = _largest_sizes(call)
            self._note_place(self.largest_sizes)
        elif not all(map(self.contents.is_exact, deciding)):
            self._note_place(self.made_up_sizes)
            if 0 in sizes.values():
                self.last_made_up_nothing = len(self.tape)
        plain = at_sizes(call, Substitution(sizes))
        plain.binds, plain.computed = (), plain.computed and plain.result
        find_roles(plain, writes=bool(call.written))
        return plain

    def _apply(self, node: Node, tensors: list[Any], adapter: TensorAdapter) -> Any:
        if node.call.operator.returns is not Returns.NUMBER:
            return super()._apply(node, tensors, adapter)
        (layout,) = node.call.layouts
        node.outputs = [Value(layout, Storage(layout.storage_bytes, self.tape))]
        self.tape.append(node)
        value = node.inputs[0] if node.operator == "_local_scalar_dense" else node.outputs[0]
        number = self.read(value).item()
        if self.contents.is_exact(value):
            return number
        if isinstance(number, bool):
            self.note_made_up_branch()
            # Two tensors that are compared as a whole are most often meant to be the same.
            return passing_answer(number or len(node.inputs) > 1, sys._getframe())
        return MADE_UP_NUMBER if isinstance(number, float) and not math.isfinite(number) else number

    def require_indices_in_range(self, node: Node) -> None:
        """Raise where real data, such as a token or a label, lies outside what it indexes."""
        assert node.call.operator.indexing is not None
        for use in node.call.evaluate(node.call.operator.indexing):
            if not isinstance(use, Lookup) or use.is_void is True:
                continue
            argument = node.arguments[use.parameter]
            indices: Value = argument if use.position is None else argument[use.position]
            if not indices.dtype.is_integer or not self.contents.is_exact(indices):
                continue
            array, size = self.contents.array(indices), int(use.size)
            outside = (array < (-size if use.counts_from_end else 0)) | (array >= size)
            if use.ignored is not None:
                outside &= array != int(use.ignored)
            wrong = array[outside]
            if len(wrong) and self.contents.is_exact(indices):
                error = OutOfRangeError(f"the data has the index {wrong[0]}, which must lie from 0 to {size - 1}")
                raise _at_node(error, node, use.parameter, indices)

    def require_probabilities(self, node: Node) -> None:
        """Raise where real targets of `binary_cross_entropy` lie outside of 0 to 1, as masks of 255 do."""
        target = node.arguments["target"]
        for extreme in self.contents.extremes(target):
            if not 0 <= extreme <= 1:
                error = ArgumentError(f"the data has the target {extreme:g}, which must lie from 0 to 1")
                raise _at_node(error, node, "target", target)


def _at_node(error: OperatorError, node: Node, parameter: str, wrong: Value) -> OperatorError:
    error.operator, error.place = node.call.operator.stem, node.place
    error.operands = Operand("input", repr(node.inputs[0])), Operand(parameter, repr(wrong))
    return error


def _largest_sizes(call: Call) -> dict[str, int]:
    """Give each size that values decide the most that it can be."""
    sizes = {}
    for symbol in call.binds:
        if symbol.high == math.inf:
            raise UndecidedError(f"values decide the size of {call.operator.stem}'s result, which has no known bound")
        sizes[symbol.name] = int(symbol.high)
    return sizes
