"""The functions of `np.random` that take symbolic sizes, and the seed that they follow.

Unless the function seeds NumPy, they are ordinary random operators. After a seed they are NumPy's own draws, each from
the state that the one before left, so a run gives NumPy's very numbers at any size. Other draws are real, and
unless they follow a seed, the trace is marked as good for one run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..core.operands import broadcast_shapes
from ..executors.numpy.routines import packed_state
from ..runtime.errors import UnsupportedOpError
from ..symbolic import Size
from ..tensor import creation
from ..tensor.adapter import call, constant
from ..tensor.aliases import ShapeLike
from ..tensor.tensor import MetaTensor
from ..tracing.draws import note_seed
from .conversion import as_array, as_tensor, check_in_run, exclude_from_memory, implements
from .creating import sizes_of
from .dtypes import DTypeLike, from_numpy_dtype
from .indexing import as_number

_get_state = np.random.get_state


class Seeding:
    """What one trace knows of NumPy's global generator."""

    def __init__(self) -> None:
        self.is_seeded = False
        # The state after a draw that was traced. The real generator has then fallen behind, at `_stale`.
        self.traced_state: MetaTensor | None = None
        self._stale: Any = None

    def reseed(self, seeder: Callable[[], object], is_repeatable: bool) -> None:
        """Let `seeder` set the real generator's state."""
        self.require_no_other_draws()
        note_seed(_get_state.__self__, is_repeatable)  # type: ignore[attr-defined]
        seeder()
        self.is_seeded, self.traced_state = is_repeatable, None

    def draw(self, distribution: str, parameters: list[MetaTensor], size: Sequence[Size], dtype: DTypeLike) -> Any:
        """Trace the `RandomState` method of this name."""
        self.require_no_other_draws()
        if self.traced_state is None:
            self._stale = packed_state(_get_state())
            self.traced_state = exclude_from_memory(constant(self._stale))
        drawn, state = call("_numpy_draw", self.traced_state, distribution, parameters, size, from_numpy_dtype(dtype))
        self.traced_state = exclude_from_memory(state)
        return drawn

    def require_no_other_draws(self) -> None:
        """Refuse if an untraced function drew from the real generator, which is behind and gave the wrong numbers."""
        if self.traced_state is not None and not np.array_equal(self._stale, packed_state(_get_state())):
            raise UnsupportedOpError(
                "after np.random.seed and a draw of a symbolic size, only rand, randn, random, normal, uniform, "
                "randint and permutation can be traced"
            )


seeding: ContextVar[Seeding | None] = ContextVar("metatensor_numpy_seeding", default=None)


@contextmanager
def seeds_followed() -> Iterator[None]:
    """Follow the seeds of NumPy's global generator during a traced call, and restore its state afterwards."""
    own = Seeding()
    token = seeding.set(own)
    try:
        yield
        own.require_no_other_draws()
    finally:
        seeding.reset(token)


def is_unseeded() -> bool:
    """Whether a draw differs from call to call, so that a run must make its own."""
    own = seeding.get()
    return own is not None and not own.is_seeded


def is_ahead_of_numpy() -> bool:
    """Whether even a draw of a plain size must be traced, since the real generator has fallen behind."""
    own = seeding.get()
    return own is not None and own.traced_state is not None


def _draw(
    distribution: str,
    parameters: Sequence[Any],
    size: ShapeLike | None,
    unseeded: Callable[[list[Size]], Any],
    dtype: DTypeLike = float,
) -> Any:
    """Trace a draw from the seeded state, or without a seed by `unseeded`, which uses ordinary operators."""
    shape = list(broadcast_shapes((), *map(np.shape, parameters))) if size is None else sizes_of(size)
    own = seeding.get()
    if own is None or not own.is_seeded:
        return unseeded(shape)
    return own.draw(distribution, [as_tensor(parameter, dtype) for parameter in parameters], shape, dtype)


def _unit_uniform(shape: list[Size]) -> Any:
    return as_array(creation.rand(shape, dtype="float64"))


def _unit_normal(shape: list[Size]) -> Any:
    return as_array(creation.randn(shape, dtype="float64"))


implements("random.rand")(lambda *shape: _draw("random_sample", [], shape, _unit_uniform))
implements("random.randn")(lambda *shape: _draw("standard_normal", [], shape, _unit_normal))
implements("random.random")(lambda size=None: _draw("random_sample", [], size, _unit_uniform))


@implements("random.normal")
def normal(loc: Any = 0.0, scale: Any = 1.0, size: ShapeLike | None = None) -> Any:
    if not isinstance(scale, int | float) or scale < 0:
        check_in_run(~(as_array(scale) < 0), "the scale of a normal distribution cannot be negative")
    return _draw("normal", [loc, scale], size, lambda shape: _unit_normal(shape) * scale + loc)


@implements("random.uniform")
def uniform(low: Any = 0.0, high: Any = 1.0, size: ShapeLike | None = None) -> Any:
    return _draw("uniform", [low, high], size, lambda shape: _unit_uniform(shape) * (high - low) + low)


@implements("random.randint")
def randint(low: Any, high: Any = None, size: ShapeLike | None = None) -> Any:
    ends = [0, low] if high is None else [low, high]
    return _draw("randint", ends, size, lambda shape: creation.randint(*map(as_number, ends), shape), np.int64)


@implements("random.permutation")
def permutation(x: Any) -> Any:
    count = np.shape(x)[0] if np.ndim(x) else as_number(x)
    order = _draw("permutation", [], count, lambda _: call("randperm", count), np.int64)
    return as_array(x)[as_array(order)] if np.ndim(x) else order
