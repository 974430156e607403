"""Operators on tensors with named axes: line the names up, and treat them as batch axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.operands import axis_of
from ..core.operators import Operator, Returns
from ..core.registry import operator
from ..core.trees import leaves, map_leaves
from ..runtime.errors import NotSupportedError
from ..symbolic import Dim, Size, product
from . import products, shaping
from .adapter import apply, call
from .named import Named, named, position_of, require_one_size
from .tensor import MetaTensor

Sizes = dict[Dim, Size]
_AXIS_PARAMETERS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
_PRODUCTS = ("mm", "bmm", "mv", "dot")
# These work on the last axes, whatever stands in front.
_TRAILING = ("linalg", "copies", "factories", "random", "distances", "embeddings")
_TRAILING_NAMES = (
    "alias",
    "detach",
    "tril",
    "triu",
    "native_layer_norm",
    "constant_pad_nd",
    "pixel_shuffle",
    "pixel_unshuffle",
    "view_as_real",
    "view_as_complex",
    "_conj",
    "view.dtype",
)
# These have one batch axis in front, into which the named axes fold.
_FOLDING = ("convolution", "pooling", "padding", "resampling", "attention")


def _union(tensors: list[MetaTensor]) -> Sizes:
    """The size of each named axis that any of the tensors has."""
    sizes: Sizes = {}
    for tensor in tensors:
        for dim, size in getattr(tensor, "sizes", {}).items():
            require_one_size(dim, sizes.setdefault(dim, size), size)
    return sizes


def _aligned(tensor: MetaTensor, sizes: Sizes, rank: int | None = None) -> MetaTensor:
    """The plain tensor with a leading axis for each name in `sizes`.

    With `rank`, it gets that many positional axes, and the missing names have size 1. Otherwise they are expanded.
    """
    own = tensor.dims if isinstance(tensor, Named) else ()
    plain = tensor.plain if isinstance(tensor, Named) else tensor
    order = [position_of(dim, own) for dim in sizes if dim in set(own)] + list(range(len(own), plain.ndim))
    if order != sorted(order):
        plain = shaping.permute(plain, order)
    padding = [] if rank is None else [1] * (rank - tensor.ndim)
    shape = [*[size if dim in set(own) else 1 for dim, size in sizes.items()], *padding, *tensor.shape]
    if len(shape) != plain.ndim:
        plain = shaping.view(plain, shape)
    if rank is None and len(own) != len(sizes):
        plain = shaping.expand(plain, (*sizes.values(), *tensor.shape))
    return plain


def _on_tensors(function: Callable[[MetaTensor], MetaTensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, MetaTensor) else leaf, tree)


def multiplied(product: Named) -> MetaTensor:
    """Compute a product that was put off, as a plain tensor."""
    rank = max(factor.ndim for factor in product.factors)
    left, right = (_aligned(factor, product.sizes, rank) for factor in product.factors)
    return left * right


def _contracted(product: Named, summed: list[Dim]) -> MetaTensor:
    """The sum of a product that was put off, as a matrix product, so that the product itself is never stored."""
    gone = {position_of(dim, product.dims) for dim in summed}
    kept = [dim for axis, dim in enumerate(product.dims) if axis not in gone]
    labels: Any = [[*[dim.name for dim in factor.dims], *range(-factor.ndim, 0)] for factor in product.factors]
    wanted: Any = [*[dim.name for dim in kept], *range(-max(factor.ndim for factor in product.factors), 0)]
    return named(products.contract([factor.plain for factor in product.factors], labels, wanted), kept)


def batched(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply an operator to arguments of which some have named axes, as if once for each position along those."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, MetaTensor)]
    sizes, name, first = _union(tensors), op.name, args[0]
    dims, family = list(sizes), getattr(op.rule, "__module__", "").rpartition(".")[2]
    is_product = name == "mul.Tensor" and all(isinstance(arg, Named) for arg in args)
    if is_product and first.dtype is args[1].dtype and first.dtype.is_inexact:
        return Named(None, sizes, args)
    is_plain_sum = name == "sum.dim_IntList" and args[1] and not any(args[2:]) and not kwargs
    if is_plain_sum and first.factors and all(isinstance(dim, Dim) for dim in args[1]):
        return _contracted(first, args[1])
    if name in _PRODUCTS:
        return _matrix_product(name, args, sizes)
    if name == "addmm":
        return args[0] * kwargs.get("beta", 1) + call("mm", *args[1:]) * kwargs.get("alpha", 1)
    if name == "index.Tensor":
        return _indexed(first, args[1], sizes)
    if name in ("view", "expand", "repeat"):
        return _resized(op, first, args[1], sizes)
    if name in ("permute", "t"):
        order = args[1] if name == "permute" else range(first.ndim)[::-1]
        positions = [len(dims) + axis_of(axis, first.ndim) for axis in order]
        return named(shaping.permute(first.plain, [*range(len(dims)), *positions]), dims)
    if any(parameter in _AXIS_PARAMETERS for parameter in op.schema.parameters):
        return _along_axes(op, args, kwargs, sizes)
    if family in ("pointwise", "activations") or name in ("copy_", "fill_.Scalar", "zero_"):
        rank = max(tensor.ndim for tensor in tensors)
        result = apply(
            op,
            *_on_tensors(lambda leaf: _aligned(leaf, sizes, rank) if isinstance(leaf, Named) else leaf, (args, kwargs)),
        )
        return first if op.returns is Returns.SELF else _on_tensors(lambda part: named(part, dims), result)
    is_alone = sum(isinstance(tensor, Named) for tensor in tensors) == 1
    is_trailing = family in _TRAILING or name in _TRAILING_NAMES
    if is_trailing and not name.startswith("new_") and op.returns is not Returns.NUMBER:
        if family in ("linalg", "distances"):
            return _on_trailing_axes(op, args, kwargs, sizes, every_operand=True)
        # The first argument of `embedding` is its table, and the second has the batch.
        batch = args[1] if name == "embedding" else first
        if is_alone and isinstance(batch, Named):
            return _on_trailing_axes(op, args, kwargs, sizes, every_operand=False)
    elif family in _FOLDING and (family == "attention" or (is_alone and isinstance(first, Named))):
        return _folded(op, args, kwargs, sizes, every_operand=family == "attention")
    raise NotSupportedError(f"{name} cannot treat {dims} as batch axes here; turn them into positions with .order()")


def _matrix_product(name: str, operands: Sequence[MetaTensor], sizes: Sizes) -> MetaTensor:
    """Multiply operands with named axes. Vectors become rows and columns, which `matmul` would take for matrices."""
    left, right = (_aligned(operand, sizes, operand.ndim) for operand in operands)
    if name == "dot":
        left = left.unsqueeze(-2)
    if operands[1].ndim == 1:
        right = right.unsqueeze(-1)
    result = left @ right
    if name == "dot":
        result = result[..., 0, 0]
    elif name == "mv":
        result = result[..., 0]
    return named(result, list(sizes))


def _resized(op: Operator, tensor: MetaTensor, shape: Sequence[Size], sizes: Sizes) -> MetaTensor:
    """`view`, `expand` or `repeat`, with entries for the named axes put before `shape`."""
    if op.name == "view":
        return named(shaping.reshape(_aligned(tensor, sizes), [*sizes.values(), *shape]), list(sizes))
    leading: list[Size] = [1] * len(sizes) if op.name == "repeat" else list(sizes.values())
    return named(apply(op, (_aligned(tensor, sizes, len(shape)), [*leading, *shape])), list(sizes))


def _on_trailing_axes(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes, every_operand: bool
) -> Any:
    """Apply an operator that ignores leading axes, with the named axes standing in front."""

    def align(tensor: MetaTensor) -> MetaTensor:
        return _aligned(tensor, sizes) if every_operand or isinstance(tensor, Named) else tensor

    result = apply(op, *_on_tensors(align, (args, kwargs)))
    if op.returns is Returns.SELF:
        return args[0]
    return _on_tensors(lambda part: named(part, list(sizes)) if part.ndim >= len(sizes) else part, result)


def _folded(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes, every_operand: bool) -> Any:
    """Apply an operator with one batch axis in front: merge the named axes into it, and split them off the results."""
    leading = (*sizes.values(), args[0].shape[0])

    def fold(tensor: MetaTensor) -> MetaTensor:
        if not (every_operand or isinstance(tensor, Named)):
            return tensor
        whole = shaping.expand(_aligned(tensor, sizes), (*leading, *tensor.shape[1:]))
        return shaping.reshape(whole, (product(leading), *tensor.shape[1:]))

    result = apply(op, *_on_tensors(fold, (args, kwargs)))

    def unfold(tensor: MetaTensor) -> MetaTensor:
        # A GPU's attention also returns the seeds of its dropout, which have no batch.
        return named(shaping.unflatten(tensor, 0, leading), list(sizes)) if tensor.ndim > 1 else tensor

    return _on_tensors(unfold, result)


def _along_axes(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes) -> Any:
    """Apply an operator that takes axes: turn Dims into positions, and shift positions past the named axes."""
    bound = op.schema.signature.bind(*args, **kwargs)
    first = next(leaf for leaf in leaves(args) if isinstance(leaf, MetaTensor))
    dims = list(sizes)
    adds_axis = op.name in ("unsqueeze", "stack", "diag_embed")
    rank = first.ndim + 1 if adds_axis else first.ndim
    used: list[int] = []

    def shifted(axis: int | Dim) -> int:
        position = position_of(axis, dims) if isinstance(axis, Dim) else len(dims) + axis_of(axis, rank)
        used.append(position)
        return position

    for name, parameter in bound.signature.parameters.items():
        if name in _AXIS_PARAMETERS:
            given = bound.arguments.get(name, parameter.default)
            if given is None or (isinstance(given, list | tuple) and not given):
                if not first.ndim:
                    return first if op.returns is Returns.VIEW else batched(op, (first.unsqueeze(0), *args[1:]), kwargs)
                if op.name in ("argmax", "argmin"):
                    return call(op.name, first.flatten(), 0)
                given = list(range(first.ndim))
            bound.arguments[name] = map_leaves(shifted, given)

    def align(tensor: MetaTensor) -> MetaTensor:
        is_index = op.name.startswith("index_") and tensor.ndim == 1 and tensor.dtype.is_integer and tensor is not first
        return tensor if is_index else _aligned(tensor, sizes)

    plain_args, plain_kwargs = _on_tensors(align, (bound.args, bound.kwargs))
    op = operator({"max": "amax", "min": "amin"}.get(op.name, op.name))

    def rebound(result: MetaTensor) -> MetaTensor:
        drops_axes = result.ndim < len(dims) + first.ndim
        return named(result, [dim for axis, dim in enumerate(dims) if not (drops_axes and axis in used)])

    result = apply(op, plain_args, plain_kwargs)
    return args[0] if op.returns is Returns.SELF else _on_tensors(rebound, result)


def _indexed(tensor: MetaTensor, indices: list[Any], sizes: Sizes) -> MetaTensor:
    """Index a tensor with named axes. Each of those gets an index of its own, which puts the picked axes first."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in ("bool", "uint8") for axis in given):
        raise NotSupportedError("a mask cannot be combined with named axes; turn them into positions with .order()")
    rank, dims = max(indices[axis].ndim for axis in given), list(sizes)
    own = tensor.dims if isinstance(tensor, Named) else ()
    counters = [named(call("arange", sizes[dim], device=tensor.device), [dim]) for dim in own]
    front = shaping.movedim(tensor, given, list(range(len(given))))
    picks = [_aligned(index, sizes, rank) for index in (*counters, *[indices[axis] for axis in given])]
    picked = named(call("index.Tensor", front.plain if isinstance(front, Named) else front, picks), dims)
    is_adjacent = given[-1] - given[0] < len(given)
    return shaping.movedim(picked, list(range(rank)), list(range(given[0], given[0] + rank))) if is_adjacent else picked
