"""Finding calls in a row that one NumPy kernel does faster, and keeping the images between them channels last.

A convolution with fixed weights takes in the batch norm, the residual sum and the ReLU that follow it. A max-pool
leaves out indices that nothing reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.dtypes import float32, float64
from ..core.layout import dense_strides
from ..core.operators import Returns
from ..core.tape import Node, Storage, Value
from ..core.trees import leaves, map_leaves
from ..symbolic import Term
from .interpreter import KERNEL_ERRORS, Interpreter, depends_on_data, failure
from .memory_order import fills_storage, has_same_shape
from .numpy.executor import NumpyExecutor, load_kernels
from .numpy.fused_convolution import FusedConvolution
from .numpy.normalization import scale_and_shift
from .numpy.pooling import max_pool_values
from .numpy.registry import POINTWISE

_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
# Beside the pointwise ones, the kernels that are as fast with channels last.
_TAKE_CHANNELS_LAST = (*_BATCH_NORMS, "cat", "constant_pad_nd", "avg_pool2d", "mean.dim")
_CHANNELS_LAST = (0, 2, 3, 1)
_EXECUTOR = NumpyExecutor()


@dataclass(frozen=True, eq=False)
class Fusion:
    """One step in place of several calls. Its kernel gets the arrays of `outputs` and then those of `inputs`."""

    # The first of the calls, which errors name.
    node: Node
    kernel: Callable[..., None]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def run(self, interpreter: Interpreter) -> None:
        try:
            arrays = [interpreter.raw(value) for value in (*self.outputs, *self.inputs)]
            if arrays[0].size:
                self.kernel(*arrays)
        except KERNEL_ERRORS as error:
            raise failure(self.node, error) from error


def is_batch_norm_in_evaluation(node: Node) -> bool:
    """Whether a call is a batch norm with fixed statistics, which only scales and shifts each channel."""
    return node.operator in _BATCH_NORMS and not node.call.arguments.get("training")


def with_fusions(
    nodes: Sequence[Node], fixed: Mapping[Storage, Any], given: Collection[Storage], results: Collection[Storage]
) -> list[Node | Fusion]:
    """The calls, with some fused. `fixed` has the buffers that never change, and `given` all that no call makes."""
    load_kernels()
    finder = _Finder(nodes, fixed, given, results)
    steps: list[Node | Fusion] = []
    position = 0
    while position < len(nodes):
        step, count = finder.convolution(position) or finder.max_pool(position) or (nodes[position], 1)
        steps.append(step)
        position += count
    return _with_channels_last(steps, {*given, *results})


class _Finder:
    """Each method returns the fusion that begins at a position, if any, and the number of calls that it stands for."""

    def __init__(
        self,
        nodes: Sequence[Node],
        fixed: Mapping[Storage, Any],
        given: Collection[Storage],
        results: Collection[Storage],
    ) -> None:
        self._nodes, self._fixed, self._given, self._results = nodes, fixed, given, results
        self._last_users = {value.storage: node for node in nodes for value in (*node.inputs, *node.outputs)}

    def max_pool(self, position: int) -> tuple[Fusion, int] | None:
        node = self._nodes[position]
        if node.operator != "max_pool2d_with_indices" or not _is_plain(node, (float32, float64)):
            return None
        if not self._ends_at(node, node.outputs[1:]):
            return None
        named = node.call.arguments
        options = named["kernel"], named["stride"] or named["kernel"], named["padding"], named["dilation"]
        return Fusion(node, lambda out, x: max_pool_values(out, x, *options), node.inputs, node.outputs[:1]), 1

    def convolution(self, position: int) -> tuple[Fusion, int] | None:
        node = self._nodes[position]
        if node.operator != "convolution" or (named := self._fixed_arguments(node)) is None:
            return None
        if named["transposed"] or not named["weight"].size:
            return None
        inputs, result = [node.inputs[0]], node.outputs[0]
        followers = list(self._nodes[position + 1 : position + 4])
        affine, limits, count = None, None, 1
        if followers and self._takes_over(followers[0], result) and (affine := self._affine(followers[0])):
            result, count = followers.pop(0).outputs[0], count + 1
        if followers and self._takes_over(followers[0], result) and self._is_residual_sum(followers[0], inputs[0]):
            inputs += [value for value in followers[0].inputs if value.storage is not result.storage]
            result, count = followers.pop(0).outputs[0], count + 1
        if followers and self._takes_over(followers[0], result) and (limits := _limits(followers[0])):
            result, count = followers.pop(0).outputs[0], count + 1
        options = [named[name] for name in ("weight", "bias", "stride", "padding", "dilation", "groups")]
        return Fusion(node, FusedConvolution(*options, affine=affine, limits=limits), inputs, [result]), count

    def _fixed_arguments(self, node: Node) -> dict[str, Any] | None:
        """A call's arguments with arrays for the tensors after the first. None unless those are all fixed."""
        weights = node.inputs[1:]
        if not _is_plain(node) or any(value.storage not in self._fixed or value.layout.symbols for value in weights):
            return None
        arrays = {value: _EXECUTOR.view(self._fixed[value.storage], value.layout) for value in weights}
        named: dict[str, Any] = map_leaves(lambda leaf: arrays.get(leaf, leaf), node.arguments)
        return named

    def _affine(self, node: Node) -> list[Any] | None:
        if not is_batch_norm_in_evaluation(node) or not self._ends_at(node, node.outputs[1:]):
            return None
        if (named := self._fixed_arguments(node)) is None:
            return None
        vectors = [named[name] for name in ("weight", "bias", "running_mean", "running_var")]
        weight, bias, mean, variance = (None if vector is None else vector.astype(float) for vector in vectors)
        return [part.ravel() for part in scale_and_shift(2, weight, bias, mean, variance, named["eps"])]

    def _is_residual_sum(self, node: Node, x: Value) -> bool:
        if base_name(node) != "add.Tensor" or len(node.inputs) != 2 or node.call.arguments["alpha"] != 1:
            return False
        left, right = node.inputs
        target = node.outputs[0]
        # The convolution would still be reading what the sum overwrites.
        if target.storage is x.storage or target.storage in self._given or not fills_storage(target):
            return False
        return left.storage is not right.storage and has_same_shape(left.layout, right.layout)

    def _takes_over(self, node: Node, value: Value) -> bool:
        """Whether a call reads a tensor as it is, and nothing can read what the tensor held after that."""
        own = [operand for operand in node.inputs if operand.storage is value.storage]
        if len(own) != 1 or own[0].layout is not value.layout or not node.outputs or not _is_plain(node):
            return False
        return node.outputs[0].storage is value.storage or self._ends_at(node, [value])

    def _ends_at(self, node: Node, values: Sequence[Value]) -> bool:
        return all(self._last_users[value.storage] is node and value.storage not in self._results for value in values)


def base_name(node: Node) -> str:
    """The operator's name, or for one that works in place, that of its functional form."""
    operator = node.call.operator
    return operator.base.name if operator.returns is Returns.SELF and operator.base else operator.name


def _is_plain(node: Node, dtypes: Collection[object] = (float32,)) -> bool:
    """Whether a call has operands of these dtypes, and options that are the same at all sizes."""
    if any(value.dtype not in dtypes or value.layout.neg for value in node.inputs) or depends_on_data(node):
        return False
    return not any(isinstance(leaf, Term) for leaf in leaves((node.call.args, node.call.kwargs)))


def _limits(node: Node) -> tuple[float, float] | None:
    """The least and the most that an activation lets through, if that is all it does."""
    if base_name(node) == "hardtanh":
        return node.call.arguments["min_val"], node.call.arguments["max_val"]
    return (0.0, float("inf")) if base_name(node) == "relu" else None


def _takes_channels_last(step: Node | Fusion) -> bool:
    if isinstance(step, Fusion):
        return not isinstance(step.kernel, FusedConvolution) or step.kernel.takes_channels_last
    return base_name(step) in POINTWISE or step.operator in _TAKE_CHANNELS_LAST


def _with_channels_last(steps: list[Node | Fusion], kept: Collection[Storage]) -> list[Node | Fusion]:
    """Lay out channels last what convolutions make, and what follows from that, wherever no view can tell."""
    uses: dict[Storage, list[tuple[Node | Fusion, Value]]] = defaultdict(list)
    for step in steps:
        for value in (*step.inputs, *step.outputs):
            uses[value.storage].append((step, value))
    moved: dict[Storage, Value] = {}
    for step in steps:
        is_convolution = isinstance(step, Fusion) and isinstance(step.kernel, FusedConvolution)
        if not step.outputs or not (is_convolution or any(value.storage in moved for value in step.inputs)):
            continue
        storage, layout = step.outputs[0].storage, step.outputs[0].layout
        is_free = storage not in kept and layout.ndim == 4 and fills_storage(step.outputs[0])
        if is_free and all(value.layout is layout and _takes_channels_last(user) for user, value in uses[storage]):
            moved[storage] = Value(layout.viewed(layout.shape, dense_strides(layout.shape, _CHANNELS_LAST)), storage)
    if not moved:
        return steps

    def relaid(values: Sequence[Value]) -> list[Value]:
        return [moved.get(value.storage, value) for value in values]

    return [replace(step, inputs=relaid(step.inputs), outputs=relaid(step.outputs)) for step in steps]
