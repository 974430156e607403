"""What an executor provides. It assumes nothing of NumPy: buffers and arrays are the executor's own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..core.layout import Layout
from ..graph.sparse import JaggedArray, SparseArray

Kernel = Callable[..., Any]


class Executor(ABC):
    """Layouts that reach an executor have plain integers in them."""

    name: str

    @abstractmethod
    def kernel(self, operator: str) -> Kernel | None:
        """The kernel of an operator, called as `kernel(out, *args, **kwargs)` with arrays for tensors.

        `out` has the structure of the rule's result. The kernel fills it and returns None, or returns
        values that are copied into it. Where values decide a size, `out` is None and the kernel returns its
        results. Views need no kernel, and in-place, `out=` and `_copy` forms fall back on their base.
        """

    @abstractmethod
    def allocate(self, nbytes: int, device: str) -> Any:
        """Allocate a buffer of `nbytes` for a tensor on `device`."""

    @abstractmethod
    def view(self, buffer: Any, layout: Layout) -> Any:
        """An array over a buffer."""

    @abstractmethod
    def as_array(self, data: Any) -> Any:
        """A caller's array, a NumPy one included, as one of this executor's. It shares memory if it can."""

    @abstractmethod
    def borrow(self, array: Any, layout: Layout) -> Any | None:
        """The array's own memory as a buffer, if it is laid out as `layout` says."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Fill `target` from `source`, broadcasting and casting."""

    @abstractmethod
    def flipped(self, array: Any, conj: bool, neg: bool) -> Any:
        """A conjugated or negated copy."""

    def sparse(self, array: SparseArray) -> Any:
        """What a run returns for a sparse result, given its parts. By default, just those."""
        return array

    def jagged(self, array: JaggedArray) -> Any:
        """What a run returns for a jagged result, given its parts. By default, just those."""
        return array

    def is_writable(self, array: Any) -> bool:
        """Whether a program may write to the caller's array. If not, the run writes to a copy."""
        return True

    def running(self, seed: int | None) -> AbstractContextManager[object]:
        """Whatever must be in force during a run."""
        return nullcontext()
