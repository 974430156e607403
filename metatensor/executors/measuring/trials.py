"""A call as plain data: what the worker needs to run it, and what the worker finds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...core.calls import named_arguments
from ...core.devices import Device
from ...core.dtypes import DType
from ...core.layout import Layout
from ...core.tape import Call
from ...core.traits import Lookup
from ...core.trees import layouts_in, leaves, map_leaves

# Kernels tell addresses apart only by how they are aligned, up to this many bytes.
_ALIGNMENT = 256
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_FACTORISATIONS = ("linalg_", "_linalg_", "cholesky", "triangular_solve", "lu_unpack")


@dataclass(frozen=True)
class Fill:
    """Harmless values for an operand. A kernel must accept them, and take its usual path on them.

    - `usual`: floats between 0.25 and 0.75, integers 0, and bools true.
    - `ones`: for divisors and pivots.
    - `below`: random indices below `last`.
    - `ramp`: whole numbers that rise evenly from `first` to `last`.
    - `total`: whole numbers, as even as can be, that add up to `last`. For a mask, that many are true.
    - `definite`: matrices whose diagonal outweighs the rest, so that every factorisation succeeds.
    """

    kind: Literal["usual", "ones", "below", "ramp", "total", "definite"] = "usual"
    last: int = 0
    first: int = 0


@dataclass(frozen=True)
class TrialTensor:
    """A layout of plain numbers, on a device without its index, and its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: str
    device: str
    conj: bool
    neg: bool
    fill: Fill

    @property
    def span(self) -> int:
        """The elements that its storage needs."""
        if 0 in self.shape:
            return 0
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))


@dataclass(frozen=True)
class NamedArgument:
    """An argument that is a dtype or a device."""

    kind: Literal["dtype", "device"]
    name: str


@dataclass(frozen=True)
class Trial:
    """One call to measure. Its `repr` is the same for calls that need the same measurement."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The leaves of the result, with None for those that are not tensors.
    results: tuple[TrialTensor | None, ...]
    # Whether the operands' values decide the results' shapes.
    binds: bool = False
    # Otherwise it runs once, for its memory alone, and its seconds are 0.
    is_timed: bool = True

    @property
    def tensors(self) -> list[TrialTensor]:
        """The results and then the operands. The scratch counts on the device of the first."""
        return [tensor for tensor in leaves((self.results, self.args, self.kwargs)) if isinstance(tensor, TrialTensor)]


class Measurement(NamedTuple):
    """What one call took."""

    # The most bytes that it held beside its operands and its results.
    scratch: int
    # The bytes of each tensor result's storage, which may be larger than its layout. None if it is not new.
    results: tuple[int | None, ...]
    host_seconds: float
    device_seconds: float = 0.0


class NotMeasured(NamedTuple):
    """Why a call keeps its modelled figures, as the end of a sentence."""

    reason: str


def trial_of(call: Call) -> Trial:
    """Describe a call whose sizes are plain numbers as a trial that a worker can run."""
    fills = iter(_fills(call))

    def plain(leaf: object) -> object:
        if isinstance(leaf, Layout):
            return _operand(leaf, next(fills))
        if isinstance(leaf, DType):
            return NamedArgument("dtype", str(leaf))
        return NamedArgument("device", leaf.type) if isinstance(leaf, Device) else leaf

    args, kwargs = map_leaves(plain, (call.args, call.kwargs))
    results = [_operand(result, Fill()) if isinstance(result, Layout) else None for result in leaves(call.result)]
    return Trial(call.operator.name, args, kwargs, tuple(results), bool(call.binds))


def trial_of_a_view() -> Trial:
    """The trial whose time stands for all calls that run no kernel."""
    matrix = TrialTensor((1, 1), (1, 1), 0, "float32", "cpu", conj=False, neg=False, fill=Fill())
    return Trial("t", (matrix,), {}, (matrix,))


def _operand(layout: Layout, fill: Fill) -> TrialTensor:
    shape, strides = tuple(map(int, layout.shape)), tuple(map(int, layout.strides))
    offset = int(layout.offset) % (_ALIGNMENT // layout.dtype.itemsize)
    return TrialTensor(shape, strides, offset, str(layout.dtype), layout.device.type, layout.conj, layout.neg, fill)


def _fills(call: Call) -> Iterator[Fill]:
    """Yield the values to fill each tensor among the arguments with, in order."""
    declared: dict[tuple[str, int], Fill] = {}
    if call.operator.indexing is not None:
        for use in call.evaluate(call.operator.indexing):
            fill = Fill("below", int(use.size)) if isinstance(use, Lookup) else Fill("total", int(use.available))
            declared[use.parameter, use.position or 0] = fill
    for name, argument in named_arguments(call.operator, call.args, call.kwargs):
        for position, leaf in enumerate(leaves(argument)):
            if isinstance(leaf, Layout):
                yield declared.get((name, position)) or _deciding(call, name, leaf) or _valid(call, name, leaf)


def _deciding(call: Call, name: str, operand: Layout) -> Fill | None:
    """The fill that gives a result the size that the estimate took, if this operand's values decide that size."""
    stem = call.operator.root.stem
    if stem == "repeat_interleave":
        return Fill("total", int(call.layouts[0].numel))
    if not call.binds:
        return None
    shape = [int(size) for size in call.layouts[0].shape]
    if stem == "nonzero" or (stem == "masked_select" and name == "mask"):
        return Fill("total", shape[0])
    if stem == "index" and name == "indices" and len(layouts_in(call.argument(name))) == 1:
        return Fill("total", shape[leaves(call.argument(name)).index(operand)])
    if (stem == "bincount" or "unique" in stem) and name == "input":
        return Fill("ramp", shape[call.arguments.get("dim") or 0] - 1)
    if name in ("input_lengths", "target_lengths"):
        most = call.argument("log_probs").shape[0] if name == "input_lengths" else call.layouts[1].shape[-1] // 2
        return Fill("ramp", first=int(most), last=int(most))
    return None


def _valid(call: Call, name: str, operand: Layout) -> Fill:
    stem, arguments = call.operator.root.stem.removeprefix("_foreach_"), call.arguments
    if operand.dtype.is_inexact:
        is_factorised = stem.startswith(_FACTORISATIONS) and operand.ndim > 1 and not stem.endswith(("norm", "exp"))
        if is_factorised:
            return Fill("definite")
        return Fill("ones" if stem == "acosh" else "usual")
    if stem in _DIVISIONS or stem == "_assert_async" or name == "pivots":
        return Fill("ones")
    if name == "indices" and "num_weights" in arguments:
        return Fill("below", int(arguments["num_weights"]))
    if name == "offsets" and "indices" in arguments:
        count, bags = int(arguments["indices"].numel), int(operand.numel)
        return Fill("ramp", count if arguments.get("include_last_offset") else count - count // max(bags, 1))
    if name == "offs":
        # The groups of a grouped product share its ragged axis evenly.
        left, right = arguments["input"], arguments["mat2"]
        count = int(left.shape[0] if right.ndim == 3 else right.shape[0 if left.ndim == 2 else 1])
        return Fill("ramp", first=count // max(int(operand.numel), 1), last=count)
    return Fill()
