"""Checks that most rules share: axes, broadcasting, and agreement of dtypes and devices."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ..runtime.errors import ArgumentError, DeviceError, DTypeError, OutOfRangeError, UnsupportedDTypeError
from ..runtime.spared_branches import spare_branch
from ..symbolic import Assumptions, Size, Truth, all_of, any_of, symbols_of, where
from ..symbolic.scope import current
from .checks import branch, known, require
from .devices import CPU, Device
from .dtypes import DType
from .layout import Layout, Shape


def axis_of(dim: int, ndim: int) -> int:
    """Normalise a possibly negative axis to count from the front. A 0-d tensor accepts 0 and -1."""
    count = max(ndim, 1)
    if not -count <= dim < count:
        raise OutOfRangeError(f"axis {dim} is out of range: it must be from {-count} to {count - 1}")
    return int(dim) % count


def axes_of(dims: Iterable[int], ndim: int) -> list[int]:
    """Normalise several axes to count from the front, and refuse one that is named twice."""
    axes = [axis_of(dim, ndim) for dim in dims]
    require(len(set(axes)) == len(axes), "an axis is named twice in {}", axes, error=ArgumentError)
    return axes


def valid_shape(sizes: Iterable[Size]) -> Shape:
    """Make a shape of sizes that the caller gave, and refuse a negative one."""
    shape = tuple(sizes)
    for size in shape:
        require(size >= 0, "a size cannot be negative, but {} has {}", list(shape), size)
    return shape


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """The shape that all the shapes broadcast to. Two free sizes are taken to be equal, as a branch."""
    result: list[Size] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast_sizes(result[axis], size, axis)
    return tuple(result)


def _broadcast_sizes(left: Size, right: Size, axis: int) -> Size:
    if left is right or known(right == 1):
        return left
    if known(left == 1):
        return right
    reason = "sizes {} and {} do not broadcast at axis {}"
    equal = left == right
    if not known(equal):
        require(any_of([equal, left == 1, right == 1]), reason, left, right, axis)
        if not current().records and not known(equal):
            # Outside a trace there is no branching, so the answer is a formula for both cases.
            return right if known(right != 1) else where(left == 1, right, left)
        if not known(equal) and not (known(left != 1) and known(right != 1)) and not branch(equal, prefer=True):
            stretched, result = (left, right) if left == 1 else (right, left)
            note_stretched(stretched)
            return result
    return right if isinstance(right, int) else left


def note_stretched(size: Size) -> None:
    """Tell the trace that a count is 1, since it broadcasts to another size. Autograd sums its gradient only then.

    That follows from the recorded conditions, but only from several together. Sizes of inputs get a new trace instead.
    """
    decider = current()
    if isinstance(decider, Assumptions) and is_decided_by_values(size):
        decider.facts.add(size == 1)


def require_expandable(
    source: Sequence[Size], target: Sequence[Size], what: str = "the operand", spares_branches: bool = False
) -> None:
    """Refuse a `source` that does not broadcast to `target`, or that would enlarge it.

    With `spares_branches`, it stays open whether a size that values decide is stretched to another such size.
    """
    reason = "{} has shape {}, which does not broadcast to {}"
    require(len(source) <= len(target), reason, what, list(source), list(target))
    for size, wanted in zip(reversed(source), reversed(target)):
        require(any_of([size == wanted, size == 1]), reason, what, list(source), list(target))
        if spares_branches and is_decided_by_values(size) and is_decided_by_values(wanted) and size is not wanted:
            spare_branch(size == 1)
        elif current().records and not known(size == 1) and not branch(size == wanted, prefer=True):
            note_stretched(size)


def is_decided_by_values(size: object) -> bool:
    """Whether the contents of a tensor have a part in a size."""
    return any(symbol.from_data for symbol in symbols_of(size))


def require_shape(layout: Layout, shape: Sequence[Size], what: str) -> None:
    """Refuse an operand of another shape. `what` names it in the error, as in "the bias"."""
    reason = "{} has shape {}, but must have {}"
    require(layout.ndim == len(shape), reason, what, list(layout.shape), list(shape))
    for size, wanted in zip(layout.shape, shape):
        require(size == wanted, reason, what, list(layout.shape), list(shape))


def same_dtype(*operands: Layout | None) -> DType:
    """The dtype that the operands must share. Those that are None are passed over."""
    found = list(dict.fromkeys(operand.dtype for operand in operands if operand is not None))
    if len(found) > 1:
        raise DTypeError(f"the operands must have one dtype, but have {' and '.join(found)}")
    return found[0]


def same_device(*operands: object, cpu_scalars: bool = False) -> Device:
    """The device that the tensors among the operands must share. With `cpu_scalars`, a 0-d CPU tensor goes with any."""
    layouts = [operand for operand in operands if isinstance(operand, Layout)]
    placed = [layout for layout in layouts if not (cpu_scalars and not layout.shape and layout.device == CPU)]
    found = list(dict.fromkeys(layout.device for layout in placed))
    if len(found) > 1:
        raise DeviceError(f"the operands must be on one device, but are on {' and '.join(found)}")
    return found[0] if found else CPU


def require_dtype(dtype: DType, supported: Collection[DType]) -> DType:
    """Refuse a dtype for which eager has no kernel."""
    if dtype not in supported:
        raise UnsupportedDTypeError(f"there is no kernel for {dtype}")
    return dtype


def axes(operand: Layout, count: int, name: str) -> Shape:
    """The shape of an operand that must have `count` axes."""
    require(operand.ndim == count, "{} must be {}-D, but has shape {}", name, count, list(operand.shape))
    return operand.shape


def require_rank(operand: Layout, ranks: Collection[int], name: str = "the input") -> None:
    """Refuse an operand whose number of axes is none of `ranks`."""
    allowed = " or ".join(f"{rank}-D" for rank in ranks)
    require(operand.ndim in ranks, "{} must be {}, but has shape {}", name, allowed, list(operand.shape))


def require_filled_samples(operand: Layout, sample: Sequence[Size]) -> None:
    """Refuse an operand that is empty on one of the axes of a sample, whose sizes are given."""
    require(all_of(size > 0 for size in sample), "only the batch may be empty in {}", list(operand.shape))


def require_argument(condition: Truth, reason: str, *parts: object) -> None:
    """`require` for a condition on an argument that is no tensor. It raises `ArgumentError`."""
    require(condition, reason, *parts, error=ArgumentError)


def require_kind(operand: Layout, allowed: Collection[DType], name: str) -> None:
    """Refuse an operand, such as an index or a mask, whose role allows few dtypes."""
    if operand.dtype not in allowed:
        raise DTypeError(f"{name} must be {' or '.join(sorted(allowed))}, not {operand.dtype}")


def size_at(operand: Layout, axis: int) -> Size:
    """The size of an axis. A 0-d tensor counts as having one axis of size 1."""
    return operand.shape[axis] if operand.shape else 1


def with_size(shape: Sequence[Size], axis: int, size: Size) -> Shape:
    """The shape with another size on one axis. A 0-d shape stays as it is."""
    return (*shape[:axis], size, *shape[axis + 1 :]) if shape else ()


def per_axis(values: Sequence[Size], count: int, name: str) -> Shape:
    """Expand an argument such as a stride, given once or for each spatial axis, to one number for each axis."""
    require_argument(len(values) in (1, count), "{} needs 1 or {} numbers, not {}", name, count, len(values))
    return tuple(values) * (count // len(values))
