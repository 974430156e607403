"""Loops over the rows and parts of MetaTensors, in a trace with general rounds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from ..core.checks import branch, known
from ..core.memory_annotations import NO_MEMORY
from ..symbolic import Expr, Size, ceildiv, minimum
from ..tracing.dispatch import current
from ..tracing.loops.induction import running_induction
from ..tracing.loops.sequences import SymbolicSequence, is_free_size
from ..tracing.loops.support import Join, LoopSupport
from .adapter import tensor_from


def _given_axis(first: Any, dim: Any = 0, *_: Any, axis: Any = None, **__: Any) -> Any:
    return dim if axis is None else axis


JOINS = {
    "stack": Join(_given_axis, stacks=True),
    **dict.fromkeys(["cat", "concat", "concatenate"], Join(_given_axis)),
    "vstack": Join(lambda *_, **__: 0, stacks=True),
    "hstack": Join(lambda first, *_, **__: int(first.ndim > 1), stacks=True),
}


def padding_after(rank: int, axis: int, extra: Any) -> list[Any]:
    """The argument of `pad` that adds to the end of one axis."""
    return [*[0] * (2 * (rank - axis) - 1), extra]


class MetaLoops(LoopSupport):
    """The other front ends build on it, since their functions have the same names."""

    # The packages whose functions are known by their names.
    packages: tuple[str, ...] = ("metatensor",)

    def name_of(self, callee: Any) -> str | None:
        """The name of one of the front end's functions, or of a method of one of its tensors."""
        if type(callee) is MethodType:
            return callee.__name__ if isinstance(callee.__self__, self.adapter.tensor_type) else None
        is_ours = type(callee) is FunctionType and str(callee.__module__).partition(".")[0] in self.packages
        return callee.__name__ if is_ours else None

    def join_for(self, callee: Any) -> Join | None:
        return JOINS.get(self.name_of(callee) or "")

    def shim_for(self, callee: Any) -> Callable[..., Any] | None:
        splitters: dict[str, Callable[..., Any]] = {"unbind": self._unbind, "split": self._split, "chunk": self._chunk}
        if (splitter := splitters.get(self.name_of(callee) or "")) is None:
            return None
        owner = getattr(callee, "__self__", None)
        return partial(splitter, owner) if isinstance(owner, self.adapter.tensor_type) else splitter

    def _unbind(self, input: Any, dim: Any = 0) -> Any:
        return NotImplemented if self._symbolic_size(input, dim) is None else self.parts(input, dim % input.ndim, None)

    def _split(self, input: Any, split_size: Any, dim: Any = 0) -> Any:
        length = self.term_of(split_size)
        if self._symbolic_size(input, dim) is None or not is_free_size(length) or not branch(length > 0, prefer=True):
            return NotImplemented
        return self.parts(input, dim % input.ndim, length)

    def _chunk(self, input: Any, chunks: Any, dim: Any = 0) -> Any:
        """A plain number of chunks needs no loop: there are only so many cases."""
        size, count = self._symbolic_size(input, dim), self.term_of(chunks)
        if size is None or type(count) is int or not is_free_size(count) or not branch(count > 0, prefer=True):
            return NotImplemented
        length = size // count if known(size % count == 0) else ceildiv(size, count)
        return self.parts(input, dim % input.ndim, length)

    def _symbolic_size(self, input: Any, dim: Any) -> Size | None:
        """The size of an axis, if it is a formula and the axis is not empty."""
        if not isinstance(input, self.adapter.tensor_type) or type(dim) is not int:
            return None
        shape = input._handle.value.shape
        size = current().decider.simplify(shape[dim]) if -len(shape) <= dim < len(shape) else None
        return size if isinstance(size, Expr) and is_free_size(size) and branch(size > 0, prefer=True) else None

    def parts(self, tensor: Any, axis: int, length: Size | None) -> Any:
        induction = running_induction()
        assert induction is not None
        # The model may go on to change the tensor's layout in place.
        whole, size = self.alias_of(tensor), induction.assumptions.simplify(tensor._handle.value.shape[axis])

        def part(position: Size) -> Any:
            if length is None:
                return whole[(*[slice(None)] * axis, induction.number(position))]
            start = position * length
            return whole.narrow(axis, induction.number(start), induction.number(minimum(length, size - start)))

        return SymbolicSequence(induction, size if length is None else ceildiv(size, length), part)

    def alias_of(self, tensor: Any) -> Any:
        """Another tensor with the same layout and storage."""
        return tensor[...]

    def stretched(self, tensor: Any, axis: int, extra: Size) -> Any:
        current().label(tensor, NO_MEMORY, "")
        return tensor_from("constant_pad_nd", tensor, padding_after(tensor.ndim, axis, extra))
