"""Whether a new shape can be laid over the same elements without a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import mul

from ..symbolic import Cond, Size, Truth, all_of, any_of, product
from ..symbolic.facts import Facts
from .checks import choose, known, require
from .layout import Layout, Shape, dense_strides
from .strides import is_contiguous, strides_equal


def infer_shape(wanted: Sequence[Size], layout: Layout) -> Shape:
    """`wanted` with its -1 filled in, if it has as many elements as the layout."""
    free = [axis for axis, size in enumerate(wanted) if size == -1]
    require(len(free) < 2, "only one size can be -1, but {} has {}", list(wanted), len(free))
    given = [size for axis, size in enumerate(wanted) if axis not in free]
    for size in given:
        require(size >= 0, "{} is no size, in {}", size, list(wanted))
    count, rest = layout.numel, product(given)
    mismatch = "shape {} cannot hold the {} elements of the input"
    if not free:
        require(rest == count, mismatch, list(wanted), count)
        return tuple(wanted)
    require(rest != 0, "the -1 in {} could be any size, since another size is 0", list(wanted))
    require(count % rest == 0, mismatch, list(wanted), count)
    return (*wanted[: free[0]], count // rest, *wanted[free[0] + 1 :])


def reshape_strides(layout: Layout, shape: Shape) -> Shape | None:
    """The strides of a view if one is possible in general. Where only some sizes allow it, a copy is right too."""
    return _view_strides(layout, shape, lambda condition: choose(condition, False))


def view_strides(layout: Layout, shape: Shape) -> Shape | None:
    """The strides of a view. Where only some sizes allow one, that is a branch."""
    general = _view_strides(layout, shape, known)
    if general is not None:
        return general
    if any_of([size == 0 for size in layout.shape]):
        return dense_strides(shape)
    return _view_strides(layout, shape, bool)


def special_view_condition(layout: Layout, shape: Shape) -> Truth:
    """When sizes above 1 make a view of a reshape that copies in general, as a square does of `x.T.reshape(m, n)`."""
    axes = [(size, stride) for size, stride in zip(layout.shape, layout.strides) if (size == 1) is not True]
    ends = list(accumulate(reversed(shape), mul))
    conditions: list[Truth] = []
    count: Size = 1
    # Wherever the elements stop stepping evenly through memory, an axis of the new shape must end too.
    for (size, stride), (outer_size, outer_stride) in pairwise(reversed(axes)):
        count *= size
        is_even = strides_equal(outer_stride, size * stride) is True
        if not is_even and any_of([count == end for end in ends]) is not True:
            above_one, facts = all_of([size >= 2, outer_size >= 2]), Facts()
            if isinstance(above_one, Cond):
                facts.add(above_one)
            conditions += above_one, any_of([count == end for end in ends if facts.decide(count == end) is not False])
    return all_of(conditions)


def _view_strides(layout: Layout, shape: Shape, holds: Callable[[Truth], bool]) -> Shape | None:
    if any(known(size == 0) for size in layout.shape):
        same = len(shape) == layout.ndim and all(known(a == b) for a, b in zip(shape, layout.shape))
        return layout.strides if same else dense_strides(shape)
    if not layout.shape:
        return (1,) * len(shape)
    strides: list[Size] = []
    remaining = list(shape)
    for count, step in _runs(layout, holds):
        covered: Size = 1
        while remaining and (known(remaining[-1] == 1) or not _is_covered(covered, count, remaining, holds)):
            strides.append(covered * step)
            covered = covered * remaining.pop()
        if remaining and not holds(covered == count):
            return None
        if not remaining and not known(covered == count) and not holds(covered == count):
            return dense_strides(shape) if is_contiguous(layout) else None
    if not all(holds(size == 1) for size in remaining):
        return None
    strides += [covered * step for _ in remaining]
    # Sizes that may be 0 count as 1 in the strides of a contiguous tensor.
    packed = dense_strides(shape)
    is_packed = all(strides_equal(a, b) is True for a, b in zip(reversed(strides), packed))
    return packed if is_packed else tuple(reversed(strides))


def _is_covered(covered: Size, count: Size, remaining: Sequence[Size], holds: Callable[[Truth], bool]) -> bool:
    """Whether the axes taken so far fill a run, so that the next one belongs to the run further out."""
    if known(covered == count):
        return True
    # An axis that continues the run in general is taken, although at size 1 it could go either way.
    if known(count % (covered * remaining[-1]) == 0) if known(covered * remaining[-1] > 0) else True:
        return False
    return holds(covered >= count)


def _runs(layout: Layout, holds: Callable[[Truth], bool]) -> list[tuple[Size, Size]]:
    """Groups of axes that step evenly through memory, innermost first: their elements and their step."""
    runs = [(layout.shape[-1], layout.strides[-1])]
    for size, stride in zip(reversed(layout.shape[:-1]), reversed(layout.strides[:-1])):
        count, step = runs[-1]
        continues = strides_equal(stride, count * step)
        if continues is True or holds(any_of([size == 1, continues])):
            runs[-1] = count * size, step
        else:
            runs.append((size, stride))
    return runs
