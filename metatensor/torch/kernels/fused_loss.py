"""Fusing a model's head with its cross-entropy, whatever its classes are called.

A first forward pass finds the products whose results reach a cross-entropy. In later passes such a product is not
computed: it gives `DeferredLogits`, which apply the model's reshaping to the hidden states and wait for the loss.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...symbolic import SpecError
from .chunked_loss import LossOptions, Transform, chunked_cross_entropy, product_dtype

_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_LOSSES = (functional.cross_entropy, functional.nll_loss)


class Head(NamedTuple):
    """Tells a product from the others of a forward pass, although FSDP gives it another weight in each."""

    classes: int
    features: int
    # How many products with a weight of this shape come before it.
    ordinal: int = 0


class _HeadMode(TorchFunctionMode):
    """Sees each product of a forward pass with a matrix of plain sizes."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[tuple[int, int]] = Counter()

    def head_of(self, function: object, args: Any, kwargs: Any) -> Head | None:
        """Count the call and return what tells it from others, if it is such a product."""
        is_linear = function is functional.linear
        if not (is_linear or function in _PRODUCTS) or len(args) < 2 or not torch.is_grad_enabled():
            return None
        if not all(isinstance(operand, Tensor) for operand in args[:2]) or "out" in kwargs:
            return None
        shape = tuple(args[1].shape if is_linear else args[1].shape[::-1])
        if len(shape) != 2 or not all(type(size) is int for size in shape):
            return None
        self._seen[shape] += 1
        return Head(*shape, self._seen[shape] - 1)


class HeadFinder(_HeadMode):
    """In this block the model runs as it is, and `heads` gets the products that a cross-entropy follows."""

    def __init__(self) -> None:
        super().__init__()
        self.heads: set[Head] = set()
        self.has_cross_entropy = False
        self._by_node: dict[object, Head] = {}

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _LOSSES:
            self.has_cross_entropy = True
            self._follow(args[0].grad_fn)
        head = self.head_of(function, args, kwargs)
        result = function(*args, **kwargs)
        if head is not None and result.grad_fn is not None:
            self._by_node[result.grad_fn] = head
        return result

    def _follow(self, node: Any) -> None:
        """Go back through autograd's graph for as long as each step has one operand, and perhaps a bias."""
        while node is not None and node not in self._by_node:
            operands = [operand for operand, _ in node.next_functions if operand is not None and operand.next_functions]
            node = operands[0] if len(operands) == 1 else None
        if node is not None:
            self.heads.add(self._by_node[node])


class FusingHeads(_HeadMode):
    """In this block each of the `heads` gives `DeferredLogits`. `count_chunks` gets the rows, classes and features."""

    def __init__(self, heads: Collection[Head], count_chunks: Callable[..., int | None] = lambda *_: None) -> None:
        super().__init__()
        self._heads, self._count_chunks = heads, count_chunks

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.head_of(function, args, kwargs) not in self._heads:
            return function(*args, **kwargs)
        hidden, weight, bias = (*args, kwargs.get("bias"))[:3]
        weight = weight if function is functional.linear else weight.t()
        return DeferredLogits(hidden, weight, bias, product_dtype(hidden), self._count_chunks)


def _refuse(use: str) -> NoReturn:
    raise SpecError(f"a fused loss never holds all logits, and this code needs them for {use}")


@dataclass(frozen=True, eq=False, repr=False)
class DeferredLogits:
    """The result of a head that was not computed. It has the methods that losses call on logits, and no others."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    count_chunks: Callable[..., int | None]
    transforms: tuple[Transform, ...] = ()
    # Where the classes are among the axes, from the end. The other axes are those of `hidden`, in order.
    class_axis: int = -1
    has_log_softmax: bool = False

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", str(function))
        if not args or not isinstance(args[0], cls):
            _refuse(name)
        return getattr(args[0], name)(*args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(name)

    def __repr__(self) -> str:
        return f"DeferredLogits({list(self.shape)})"

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden.shape[:-1])
        sizes.insert(self.class_axis % self.ndim, self.weight.shape[0])
        return torch.Size(sizes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def contiguous(self) -> DeferredLogits:
        return self

    clone = contiguous

    def to(self, *args: Any, **kwargs: Any) -> DeferredLogits:
        """Note the dtype. The chunks stay in that of the head, as in Liger's kernel."""
        dtypes = [getattr(arg, "dtype", arg) for arg in (*args, *kwargs.values())]
        return replace(self, dtype=next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype)), self.dtype))

    type = type_as = to

    def float(self) -> DeferredLogits:
        return self.to(torch.float32)

    def reshape(self, *shape: Any) -> DeferredLogits:
        *rows, classes = shape[0] if isinstance(shape[0], tuple | list) else shape
        hidden = self._with_classes_last("a reshape").hidden
        keeps_classes = classes == self.weight.shape[0] or (classes == -1 and math.prod(rows) == self._rows)
        if not keeps_classes:
            _refuse("a reshape that splits or merges the classes")
        return replace(self, hidden=hidden.reshape(*rows, hidden.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> DeferredLogits:
        if end_dim % self.ndim == self.ndim - 1:
            _refuse("a reshape that splits or merges the classes")
        return replace(self, hidden=self._with_classes_last("flatten").hidden.flatten(start_dim, end_dim))

    def permute(self, *order: Any) -> DeferredLogits:
        axes = [axis % self.ndim for axis in (order[0] if isinstance(order[0], tuple | list) else order)]
        classes = self.class_axis % self.ndim
        rows = [axis - (axis > classes) for axis in axes if axis != classes]
        return replace(self, hidden=self.hidden.permute(*rows, -1), class_axis=axes.index(classes) - self.ndim)

    def transpose(self, dim0: int, dim1: int) -> DeferredLogits:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def __getitem__(self, index: Any) -> DeferredLogits:
        """Select rows, or cut off the classes that only pad a vocabulary."""
        parts = index if isinstance(index, tuple) else (index,)
        self._with_classes_last("indexing")
        is_mask = [isinstance(part, Tensor) and part.dtype == torch.bool for part in parts]
        indexed = sum(part.ndim if mask else part is not None for part, mask in zip(parts, is_mask))
        if parts[-1] is Ellipsis or (indexed < self.ndim and not any(part is Ellipsis for part in parts)):
            return replace(self, hidden=self.hidden[parts])
        classes = parts[-1]
        if not isinstance(classes, slice) or (self.has_log_softmax and classes != slice(None)):
            _refuse("an index into the classes")
        selected = replace(self, hidden=self.hidden[(*parts[:-1], slice(None))])
        if classes.indices(self.weight.shape[0]) == (0, self.weight.shape[0], 1):
            return selected
        return replace(selected, weight=self.weight[classes], bias=None if self.bias is None else self.bias[classes])

    def _transformed(self, name: str, *operands: Any) -> DeferredLogits:
        if self.has_log_softmax or not all(isinstance(operand, int | float) for operand in operands):
            _refuse(name)
        return replace(self, transforms=(*self.transforms, (name, *operands)))

    def mul(self, other: Any) -> DeferredLogits:
        return self._transformed("mul", other)

    def div(self, other: Any) -> DeferredLogits:
        return self.mul(1 / other)

    def add(self, other: Any) -> DeferredLogits:
        """Add a number, or a bias that the model keeps apart from its head."""
        is_bias = isinstance(other, Tensor) and other.ndim and other.numel() == other.shape[-1] == self.weight.shape[0]
        if not is_bias or self.transforms or self.has_log_softmax:
            return self._transformed("add", other)
        bias = other.view(-1)
        return replace(self._with_classes_last("add"), bias=bias if self.bias is None else self.bias + bias)

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = __radd__ = add

    def tanh(self) -> DeferredLogits:
        return self._transformed("tanh")

    def sigmoid(self) -> DeferredLogits:
        return self._transformed("sigmoid")

    def log_softmax(self, dim: int | None = None, dtype: torch.dtype | None = None, **_: object) -> DeferredLogits:
        if dim is None or (dim - self.class_axis) % self.ndim:
            _refuse("a softmax over another axis than the classes")
        return replace(self.to(dtype), has_log_softmax=True)

    def nll_loss(self, target: Tensor, **options: Any) -> Tensor:
        if not self.has_log_softmax:
            _refuse("nll_loss without log_softmax")
        return self.cross_entropy(target, **options)

    def cross_entropy(self, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
        if target.is_floating_point():
            _refuse("targets that are probabilities")
        if self.class_axis % self.ndim != min(self.ndim - 1, 1):
            _refuse("a cross-entropy over another axis than the head's")
        # These two are an old spelling of `reduction`.
        if {options.pop("size_average", None), options.pop("reduce", None)} != {None}:
            _refuse("size_average and reduce")
        hidden = self.hidden.reshape(-1, self.hidden.shape[-1])
        chunks = self.count_chunks(hidden.shape[0], *self.weight.shape)
        chosen = LossOptions(weight, **options, transforms=self.transforms, chunks=chunks)
        loss = chunked_cross_entropy(hidden, self.weight, self.bias, target.reshape(-1), chosen)
        return loss.view(target.shape) if chosen.reduction == "none" else loss

    @property
    def _rows(self) -> Any:
        return self.hidden.numel() // self.hidden.shape[-1]

    def _with_classes_last(self, use: str) -> DeferredLogits:
        if self.class_axis % self.ndim != self.ndim - 1:
            _refuse(f"{use} after a transpose")
        return self
