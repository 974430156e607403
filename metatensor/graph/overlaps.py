"""In-place calls that read memory which they also write. Eager allows some, and its loop's order decides the values."""

from __future__ import annotations

from collections.abc import Callable

from ..core.layout import Layout
from ..core.mutation import passes_overlap_test
from ..core.tape import Node
from .graph import Graph, cached_per_graph

# It makes no difference how often these write to one element.
_SAME_IF_REPEATED = frozenset(["fill", "zero", "relu", "abs", "clamp", "clamp_min", "clamp_max"])


def order_dependent_write(graph: Graph, concrete: Callable[[Layout], Layout]) -> Node | None:
    """The first such call, among those whose layouts `concrete` can turn into plain numbers."""
    for node in _suspects(graph):
        target = node.inputs[node.call.written[0]]
        written = concrete(target.layout)
        if written.symbols or not written.numel:
            continue
        operator = node.call.operator
        # Other operators write to an expanded tensor only where all its copies of an element get the same.
        steps = [(size, stride) for size, stride in _steps(written) if stride or operator.writes_to_expanded]
        if operator.stem not in _SAME_IF_REPEATED and _overlap(steps):
            return node
        sources = [concrete(value.layout) for value in node.inputs if value.storage is target.storage]
        sources = [source for source in sources if not source.symbols]
        # At some sizes a view with gaps is dense, and then eager refuses it where it differs in strides only.
        if node.call.targets and not all(passes_overlap_test(written, source) for source in sources):
            return node
        if any(_is_read_too_late(source, written) for source in sources):
            return node
    return None


def may_overlap(graph: Graph) -> bool:
    """Whether some call writes to memory that it may also read at other places."""
    return bool(_suspects(graph))


@cached_per_graph
def _suspects(graph: Graph) -> list[Node]:
    viewed = {node.inputs[0].storage for node in graph.nodes if node.call.operator.may_overlap}
    found = []
    for node in graph.nodes:
        if len(node.call.written) == 1:
            target = node.inputs[node.call.written[0]]
            has_alias = any(
                value.storage is target.storage and value.layout is not target.layout for value in node.inputs
            )
            if has_alias or target.storage in viewed:
                found.append(node)
    return found


def _overlap(steps: list[tuple[int, int]]) -> bool:
    """As the windows of `unfold` do, if their step is less than their size."""
    reach = 0
    for stride, size in sorted((abs(stride), size) for size, stride in steps):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _is_read_too_late(source: Layout, target: Layout) -> bool:
    """A source that runs ahead of its target in step, as in `x[:, :-1] = x[:, 1:]`, is read before it is written."""
    import numpy
    from numpy.lib.stride_tricks import as_strided

    if _steps(source) == _steps(target) and source.offset >= target.offset:
        return False
    # The arrays are never read, so they need no memory behind them.
    origin = numpy.empty(1, "uint8")
    arrays = []
    for layout in source, target:
        width, steps = layout.dtype.itemsize, _steps(layout)
        start = as_strided(origin, [int(layout.offset) + 1], [width])[-1:]
        arrays.append(as_strided(start, [size for size, _ in steps], [width * stride for _, stride in steps]))
    return numpy.shares_memory(arrays[0], arrays[1])


def _steps(layout: Layout) -> list[tuple[int, int]]:
    """The size and the stride of each axis that matters."""
    return [(int(size), int(stride)) for size, stride in zip(layout.shape, layout.strides) if size != 1]
