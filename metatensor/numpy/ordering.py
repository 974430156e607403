"""What `order=` means for a given array: "A" and "K" depend on how it lies in memory, as its flags do."""

from __future__ import annotations

from functools import cmp_to_key

from ..core import strides
from ..core.checks import known, require
from ..core.tape import Node, Storage
from ..executors.binding import READS_IN_MEMORY_ORDER
from ..runtime.errors import ArgumentValueError, UnsupportedOpError
from ..symbolic import bounds
from ..tensor.tensor import MetaTensor
from ..tracing.dispatch import current

# Besides pointwise operators, those whose results lie as NumPy's do if their operands do.
_KEEP_ORDER = ("clone", "_to_copy", "empty_like", "zeros_like", "ones_like")
_ALWAYS_BY_ROWS = ("mm", "bmm")
_FLAG_LETTERS = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable", "A": "aligned"}


def checked_order(order: str | None, allowed: str = "CFAK", default: str = "C") -> str:
    """The order as one capital letter."""
    letter = default if order is None else order.upper()
    require(
        letter in list(allowed), "order is one of {}, not {!r}", ", ".join(allowed), order, error=ArgumentValueError
    )
    return letter


def is_by_columns(tensor: MetaTensor, order: str) -> bool:
    """Whether the order is "F", or is "A" and the array is contiguous only in Fortran's order."""
    if order != "A" or tensor.ndim < 2:
        return order == "F"
    _require_numpys_strides(tensor)
    return strides.is_contiguous_exactly(tensor.T._layout) and not strides.is_contiguous_exactly(tensor._layout)


def note_reading_order(tensor: MetaTensor, order: str) -> None:
    """Have runs check the strides of their inputs, if these decide the order in which elements are read."""
    if order in "AK" and tensor.ndim > 1:
        current().memory.assume(READS_IN_MEMORY_ORDER)


def in_order(tensor: MetaTensor, order: str | None) -> MetaTensor:
    """A view whose row-major order is the order in which `ravel` reads the elements."""
    letter = checked_order(order)
    note_reading_order(tensor, letter)
    if letter != "K" or tensor.ndim < 2:
        return tensor.T if is_by_columns(tensor, letter) else tensor
    _require_numpys_strides(tensor)
    steps = [-step if bounds(step)[1] <= 0 else step for step in tensor.stride()]
    long_axes = [axis for axis in range(tensor.ndim) if not known(tensor.shape[axis] == 1)]
    stepping = [axis for axis in long_axes if not known(steps[axis] == 0)]
    by_size = cmp_to_key(strides.compare_sizes)
    axes = sorted(stepping, key=lambda axis: by_size(steps[axis]), reverse=True)
    if axes == stepping:
        return tensor
    require(stepping == long_axes, 'order="K" cannot be traced for a broadcast array', error=UnsupportedOpError)
    return tensor.permute([*axes, *[axis for axis in range(tensor.ndim) if axis not in axes]])


class Flags:
    """`ndarray.flags`. Each is worked out when it is read, since contiguity may take a branch on sizes."""

    __slots__ = ("_tensor",)
    aligned = writeable = True

    def __init__(self, tensor: MetaTensor) -> None:
        self._tensor = tensor

    @property
    def c_contiguous(self) -> bool:
        _require_numpys_strides(self._tensor)
        return strides.is_contiguous_exactly(self._tensor._layout)

    @property
    def f_contiguous(self) -> bool:
        return Flags(self._tensor.T).c_contiguous

    @property
    def owndata(self) -> bool:
        return self._tensor._handle.owner is None

    contiguous, fortran = c_contiguous, f_contiguous

    def __getitem__(self, name: str) -> object:
        return getattr(self, _FLAG_LETTERS.get(name, name.lower()))


def _require_numpys_strides(tensor: MetaTensor) -> None:
    """Refuse where NumPy may lay the array out otherwise than our operators do, as after indexing with an array."""
    storage = tensor._handle.value.storage
    doubtful: set[Storage] = set()
    for node in storage.tape or []:
        made = [value for value in node.outputs if all(value.storage is not read.storage for read in node.inputs)]
        if any(value.layout.ndim > 1 for value in made) and not _lays_out_as_numpy(node, doubtful):
            doubtful.update(value.storage for value in made)
    if storage in doubtful:
        raise UnsupportedOpError(
            "the result depends on how NumPy lays this array out in memory, which is not modelled; "
            'name the order "C" or "F"'
        )


def _lays_out_as_numpy(node: Node, doubtful: set[Storage]) -> bool:
    operands = [value for value in node.inputs if value.layout.ndim > 1]
    if not operands or node.operator in _ALWAYS_BY_ROWS or node.kwargs.get("memory_format") == strides.CONTIGUOUS:
        return True
    if any(value.storage in doubtful for value in operands):
        return False
    if node.call.operator.promotion is None and node.operator not in _KEEP_ORDER:
        return False
    # Where operands disagree, ATen follows the first and NumPy goes by rows.
    are_alike = len({value.layout.strides for value in operands}) == 1
    return are_alike or all(strides.is_contiguous(value.layout) for value in operands)
