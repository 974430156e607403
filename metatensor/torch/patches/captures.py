"""The tensors that a function reads without being given them: those that it closes over, and modules' weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.trees import map_leaves
from ...torch_private import is_transformed, tree_leaves


class Captures(TorchFunctionMode):
    """A block in which PyTorch's functions get `replace(tensor)` for each tensor that was made before it."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace
        # Those that were replaced by another tensor.
        self.originals: list[Tensor] = []
        # By the original's `id`.
        self._replacements: dict[int, Tensor] = {}
        self._own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def replaced(self, tree: Any) -> Any:
        """Return the same nest of containers, with the replacements in it."""
        return map_leaves(self._replacement, tree)

    def _replacement(self, item: Any) -> Any:
        # `vmap` makes its own wrappers, around tensors that have come this way.
        if not isinstance(item, Tensor) or id(item) in self._own or is_transformed(item):
            return item
        if id(item) not in self._replacements:
            made = self._replace(item)
            self._own[id(made)] = made
            if made is item:
                return item
            self.originals.append(item)
            self._replacements[id(item)] = made
        return self._replacements[id(item)]

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*self.replaced(args), **self.replaced(kwargs or {}))
        self._own.update({id(leaf): leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)})
        return result
