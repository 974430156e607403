"""What an induction needs to know of a front end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...core.repeats import Repeat
from ...core.tape import Handle
from ...symbolic import Size
from ..adapter import TensorAdapter


class Join(NamedTuple):
    """A function that joins a list of tensors along one axis."""

    # Gets the first tensor and the call's other arguments.
    axis: Callable[..., Any]
    # Whether each tensor gives one row of that axis. Otherwise one that has the axis gives its own rows.
    stacks: bool = False


class LoopSupport:
    """Each trace with general rounds has an object of its front end's subclass."""

    def __init__(self, adapter: TensorAdapter) -> None:
        self.adapter = adapter

    def term_of(self, item: Any) -> Any:
        """The term inside one of the front end's symbolic numbers. Anything else stays as it is."""
        return item

    def tensor_state(self, item: Any) -> Sequence[object] | None:
        """What code can tell of a tensor besides its layout, or None if the item is no tensor."""
        return () if isinstance(item, self.adapter.tensor_type) else None

    def indexable(self, item: Any) -> Any:
        """What to index in place of an item, so that the index of a round need not be a plain number."""
        return item

    def parts(self, tensor: Any, axis: int, length: Size | None) -> Any:
        """The sequence of a tensor's parts of that length along a symbolic axis, or of its rows if there is none."""
        raise NotImplementedError

    def join_for(self, callee: Any) -> Join | None:
        """How a function joins tensors, if it does."""
        return None

    def shim_for(self, callee: Any) -> Callable[..., Any] | None:
        """The form of a function that gives or takes a symbolic sequence. It may answer `NotImplemented`."""
        return None

    def stretched(self, tensor: Any, axis: int, extra: Size) -> Any:
        """A new tensor that is longer along one axis. Its contents mean nothing."""
        raise NotImplementedError

    def rebind(self, tensor: Any, handle: Handle) -> None:
        """Give a tensor another layout."""
        self.adapter.rebind(tensor, handle)

    def failure(self) -> str | None:
        """Why a trace that has ended proves nothing, if the front end knows a reason."""
        return None

    def mark(self) -> Hashable:
        """Note where a round begins or ends, for `backward_repeats`."""
        return None

    def backward_repeats(self, forward: Repeat, marks: Sequence[Any]) -> list[Repeat]:
        """The stretches of backward passes that belong to the two general rounds which lie between three marks."""
        return []
