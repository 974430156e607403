"""Carrying out a chain of pointwise calls block by block, with the NumPy kernels and on several threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.tape import Node, Value
from ..core.trees import map_leaves
from .chains import Chain
from .fusion import is_batch_norm_in_evaluation
from .interpreter import KERNEL_ERRORS, Interpreter, Template, failure, kernel_for
from .numpy.normalization import channel_affine, scale_and_shift
from .numpy.registry import Array, numpy_dtype
from .numpy.threads import BLOCK_ELEMENTS, row_blocks, share
from .protocol import Kernel

Block = tuple[slice, ...]
_WHOLE = slice(None)
_AFFINE_TEMPLATE = Template([None] * 3, range(3), {})
# NumPy copies operands that broadcast into a buffer of this length, to make its inner loop longer. With its default of
# 8192, that halves the speed for rows that are long enough as they are.
_BUFFER_ELEMENTS = 512


@dataclass(frozen=True)
class _Link:
    """One call. Its tensors are named by their positions among those of a block: first registers, then whole arrays."""

    node: Node
    kernel: Kernel
    operands: Sequence[int]
    target: int


class BlockRunner:
    """One chain. It can be called for any number of runs, at any sizes."""

    def __init__(self, chain: Chain, interpreter: Interpreter) -> None:
        self._chain = chain
        # All arrays are transposed so that the results' axes go from the outermost in memory to the innermost.
        self._order = chain.order
        self._executor = interpreter.executor
        dtypes = {
            chain.registers[node.outputs[0].storage]: numpy_dtype(node.outputs[0].dtype)
            for node in chain.nodes
            if node.outputs[0].storage in chain.registers
        }
        self._register_dtypes = [dtypes[number] for number in range(len(dtypes))]
        # What each whole array is: a tensor, or one of the two vectors that a batch norm comes down to.
        self._sources: list[Value | tuple[Node, int]] = []
        self._links = [self._link(node, interpreter) for node in chain.nodes]

    def _link(self, node: Node, interpreter: Interpreter) -> _Link:
        target = self._position(node.outputs[0])
        if is_batch_norm_in_evaluation(node):
            operands = [self._position(source) for source in (node.inputs[0], (node, 0), (node, 1))]
            return _Link(node, channel_affine, operands, target)
        kernel = kernel_for(interpreter.executor, node.call.operator)
        assert kernel is not None
        return _Link(node, kernel, list(map(self._position, node.inputs)), target)

    def _position(self, source: Value | tuple[Node, int]) -> int:
        if isinstance(source, Value) and source.storage in self._chain.registers:
            return self._chain.registers[source.storage]
        self._sources.append(source)
        return len(self._register_dtypes) + len(self._sources) - 1

    def __call__(self, interpreter: Interpreter) -> None:
        norms = {link.node: _folded(link.node, interpreter) for link in self._links if link.kernel is channel_affine}
        arrays = [
            interpreter.raw(source) if isinstance(source, Value) else norms[source[0]][source[1]]
            for source in self._sources
        ]
        aligned = list(map(self._aligned, arrays))
        templates = [
            _AFFINE_TEMPLATE if link.node in norms else interpreter.template(link.node.call) for link in self._links
        ]
        shape = [interpreter.evaluate(self._chain.layout.shape[axis]) for axis in self._order]
        share(row_blocks(shape, len(shape)), lambda blocks: self._work(aligned, templates, blocks))

    def _aligned(self, array: Array) -> Array:
        """View an array in the block's order of axes. A 0-d one stays 0-d, since that has less say in promotion."""
        if not array.ndim:
            return array
        return array[(None,) * (len(self._order) - array.ndim)].transpose(self._order)

    def _work(self, arrays: Sequence[Array], templates: Sequence[Template], blocks: Iterator[Block]) -> None:
        scratch = [np.empty(BLOCK_ELEMENTS, dtype) for dtype in self._register_dtypes]
        with np.errstate():
            np.setbufsize(_BUFFER_ELEMENTS)
            for block in blocks:
                shape = [cut.stop - cut.start for cut in block]
                count = math.prod(shape)
                parts = [block[:count].reshape(shape) for block in scratch] + [_part(array, block) for array in arrays]
                for link, template in zip(self._links, templates):
                    self._compute(link, template, parts)

    def _compute(self, link: _Link, template: Template, parts: Sequence[Array]) -> None:
        out = parts[link.target]
        args, kwargs = template.filled([parts[position] for position in link.operands])
        try:
            returned = link.kernel(out, *args, **kwargs)
        except KERNEL_ERRORS as error:
            raise failure(link.node, error) from error
        if returned is not None and returned is not out:
            self._executor.copy(out, returned)


def _part(array: Array, block: Block) -> Array:
    if not array.ndim:
        return array
    return array[tuple([_WHOLE if size == 1 else cut for size, cut in zip(array.shape, block)])]


def _folded(node: Node, interpreter: Interpreter) -> Sequence[Array]:
    """A batch norm's scale and shift. They are worked out in each run, since its weights may have changed."""

    def plain(leaf: Any) -> Any:
        return interpreter.raw(leaf) if isinstance(leaf, Value) else interpreter.evaluate(leaf)

    named = map_leaves(plain, node.arguments)
    statistics = named["running_mean"], named["running_var"], named["eps"]
    return scale_and_shift(node.inputs[0].layout.ndim, named["weight"], named["bias"], *statistics)
