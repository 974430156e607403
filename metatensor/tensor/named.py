"""Named axes: tensors with some axes bound to Dims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from ..core.checks import require
from ..core.layout import Layout
from ..core.operators import Operator
from ..runtime.errors import ArgumentValueError
from ..symbolic import Dim, Size, product
from ..tracing.dispatch import current
from . import shaping
from .aliases import Axis
from .tensor import MetaTensor


class Named(MetaTensor):
    """A tensor with named axes.

    `shape` has the positional axes only; the `plain` tensor behind it has the named ones in front.
    """

    _holds_tensors = True

    def __init__(self, plain: MetaTensor | None, sizes: dict[Dim, Size], factors: Sequence[Named] = ()) -> None:
        # A product stays uncomputed until it is known whether a sum follows.
        self._plain, self.sizes, self.factors = plain, sizes, factors

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(self.sizes)

    @property
    def plain(self) -> MetaTensor:
        if self._plain is None:
            from .batching import multiplied

            self._plain, self.factors = multiplied(self), ()
        return self._plain

    @property
    def _layout(self) -> Layout:
        layout, count = self.plain._layout, len(self.sizes)
        return layout.viewed(layout.shape[count:], layout.strides[count:])

    def __repr__(self) -> str:
        return f"MetaTensor({self._layout}, {', '.join(f'{dim}={size}' for dim, size in self.sizes.items())})"

    def __deepcopy__(self, memo: object) -> MetaTensor:
        return Named(shaping.clone(self.plain), self.sizes)

    def size(self, dim: Axis | None = None) -> Any:
        return self.sizes[self.dims[position_of(dim, self.dims)]] if isinstance(dim, Dim) else super().size(dim)

    def order(self, *dims: Dim | Sequence[Dim]) -> MetaTensor:
        groups = [_as_group(dim) for dim in dims]
        moved = [position_of(dim, self.dims) for group in groups for dim in group]
        if len(set(moved)) < len(moved):
            raise ArgumentValueError(f"order: a Dim is named twice in {dims}")
        kept = [axis for axis in range(len(self.sizes)) if axis not in moved]
        plain = shaping.permute(self.plain, [*kept, *moved, *range(len(self.sizes), self.plain.ndim)])
        merged = [product(self.sizes[dim] for dim in group) for group in groups]
        if len(merged) != len(moved):
            plain = shaping.reshape(plain, (*plain.shape[: len(kept)], *merged, *self.shape))
        return named(plain, [self.dims[axis] for axis in kept])

    @classmethod
    def _intercept(cls, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from .batching import batched

        return batched(op, args, kwargs)


def _as_group(dims: Dim | Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(dims) if isinstance(dims, list | tuple) else (cast(Dim, dims),)


def named(plain: MetaTensor, dims: Sequence[Dim]) -> MetaTensor:
    """Bind the leading axes of a plain tensor to `dims`."""
    return Named(plain, dict(zip(dims, plain.shape))) if dims else plain


def position_of(dim: Dim, dims: Sequence[Dim]) -> int:
    """Where a Dim stands among `dims`. It goes by name, since `==` compares sizes."""
    names = [bound.name for bound in dims]
    if not isinstance(dim, Dim) or dim.name not in names:
        raise ArgumentValueError(f"no axis is bound to {dim}; the bound ones are: {', '.join(names) or 'none'}")
    return names.index(dim.name)


def require_one_size(dim: Dim, first: Size, second: Size) -> None:
    require(first == second, "{} is bound to two sizes: {} and {}", dim, first, second)


def _own_size(dim: Dim, tensor: MetaTensor) -> Size | None:
    """What a Dim stands for before it is bound here, if anything."""
    declared = dim.symbol
    if declared.low == declared.high:
        return int(declared.low)
    if isinstance(tensor, Named) and dim in tensor.sizes:
        return tensor.sizes[dim]
    in_use = {symbol.name for symbol in tensor._layout.symbols} | set(getattr(current().decider, "symbols", ()))
    return dim if dim.name in in_use else None


def _split(group: Sequence[Dim], size: Size, tensor: MetaTensor) -> list[Size]:
    """The sizes of the axes into which a group of Dims splits one axis. One of them may be inferred."""
    sizes = [_own_size(dim, tensor) for dim in group]
    unknown = [dim for dim, own in zip(group, sizes) if own is None]
    if len(unknown) > 1:
        raise ArgumentValueError(
            f"cannot tell how {size} splits into {tuple(group)}; fix all but one, as "
            f"in Dim({unknown[-1].name!r}, min=2, max=2)"
        )
    given = product(own for own in sizes if own is not None)
    fits = size % given == 0 if unknown else size == given
    require(
        fits,
        "an axis of size {} cannot be bound to {}",
        size,
        " * ".join(f"{d}" if s is None or s is d else f"{d} = {s}" for d, s in zip(group, sizes)),
    )
    parts = [size // given if own is None else own for own in sizes]
    for dim, part in zip(group, parts):
        declared = dim.symbol
        is_large_enough = declared.low <= 1 or part >= declared.low
        within = is_large_enough & (part <= declared.high) & (part % declared.multiple == 0)
        require(within, "{} was declared so that it cannot be {}", dim, part)
    return parts


def bind(tensor: MetaTensor, names: Mapping[int, Dim | Sequence[Dim]]) -> MetaTensor:
    """Bind positional axes to Dims. A tuple of Dims splits its axis, and a repeated Dim takes the diagonal."""
    plain, dims = (tensor.plain, tensor.dims) if isinstance(tensor, Named) else (tensor, ())
    labels: list[Dim | None] = list(dims)
    shape = list(plain.shape[: len(dims)])
    for axis, size in enumerate(tensor.shape):
        group = _as_group(names.get(axis, ()))
        labels += group or [None]
        shape += _split(group, size, tensor) if group else [size]
    plain = shaping.view(plain, shape) if len(shape) != plain.ndim else plain
    for dim in dict.fromkeys(label for label in labels if label is not None):
        while len(axes := [axis for axis, label in enumerate(labels) if label is dim][:2]) == 2:
            require_one_size(dim, *[plain.shape[axis] for axis in axes])
            plain = plain.diagonal(0, *axes)
            labels = [label for axis, label in enumerate(labels) if axis not in axes] + [dim]
    order = sorted(range(len(labels)), key=lambda axis: labels[axis] is None)
    return named(shaping.permute(plain, order), [label for label in labels if label is not None])
