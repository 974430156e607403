"""Watching a region's eager run: which tensors it finds, which it makes, and which of those outlive it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.operators import Operator, Returns
from ...core.tape import Node, Storage
from ...core.trees import leaves
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import Recorder
from ..engine.fake_tensor import FakeTensor
from ..engine.subclasses import is_wrapper_subclass
from .settings import Settings
from .wrappers import fake_within, handle_within, wrap_like


@dataclass(slots=True)
class _Saved:
    """What autograd saves in a region. It holds no fake tensor, so that only the code keeps those alive."""

    packed: Any
    unpack: Callable[[Any], Tensor]


class Capture:
    """A region that begins at the end of the tape, and is watched until `stop`."""

    def __init__(self, recorder: Recorder, settings: Settings) -> None:
        assert recorder.tape is not None
        self.recorder, self.tape, self.settings = recorder, recorder.tape, settings
        self.start, self.first_autograd_node = len(recorder.tape), torch_private.next_sequence_number()
        # The storages that the region has made.
        self.storages: set[Storage] = set()
        # By their `id`: the tensors that it has found, and those that it has made.
        self.found: dict[int, Tensor] = {}
        self._made: dict[int, weakref.ref[Tensor]] = {}
        self._saved: list[_Saved] = []
        self.checkpoints: dict[Node, tuple[int, str]] = {}
        # The bytes of the trained weights among those that it has found.
        self.weight_bytes = 0
        # Whether it has met a trained subclass that cannot be taken apart.
        self.has_unknown_subclass = False
        self._had_forward_gradients = torch_private.has_forward_gradients()
        self._had_autocast_cache = torch.is_autocast_cache_enabled()
        # A cached cast would outlive the region.
        torch.set_autocast_cache_enabled(False)
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.unpack(saved.packed))
        self._hooks.__enter__()
        recorder.has_draft = True
        self._unwatched = recorder.dispatch
        vars(recorder)["dispatch"] = self._watched

    def stop(self) -> None:
        """End the watching. The calls stay a draft until `release`."""
        vars(self.recorder).pop("dispatch", None)
        self._hooks.__exit__()
        torch.set_autocast_cache_enabled(self._had_autocast_cache)

    def release(self) -> None:
        """Let go of all tensors, and leave the tape as it is."""
        self._saved, self._made, self.found = [], {}, {}
        self.recorder.has_draft = False

    @property
    def can_end(self) -> bool:
        """Not inside a custom function, whose edges are fixed by then, nor under hooks that the region has set."""
        is_in_function = self._had_forward_gradients and not torch_private.has_forward_gradients()
        if (is_in_function and not torch.is_inference_mode_enabled()) or torch_private.has_function_transform():
            return False
        return bool(torch_private.saved_tensor_hooks()[0] == self._pack)

    def alive(self) -> list[Tensor]:
        """The tensors over the region's storages that the code still holds."""
        tensors = [tensor for reference in self._made.values() if (tensor := reference()) is not None]
        return [tensor for tensor in tensors if handle_within(tensor).value.storage in self.storages]

    def has_made(self, item: object) -> bool:
        """Whether this is one of the region's own tensors, or a container that holds one."""
        parts = list(item.values()) if isinstance(item, dict) else item if isinstance(item, list | tuple) else [item]
        return any(isinstance(part, FakeTensor) and part._handle.value.storage in self.storages for part in parts)

    def is_from_outside(self, item: object) -> bool:
        """Whether this is a tensor that needs a gradient, over a storage from before the region."""
        return isinstance(item, FakeTensor) and item.requires_grad and item._handle.value.storage not in self.storages

    def note_subclasses(self, operands: object, result: object) -> None:
        """Hear of a call above autograd. Dispatch sees only the fake tensors inside subclasses such as DTensor."""
        for tree, note in (operands, self._note_operands), (result, self._note_results):
            others = [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and is_wrapper_subclass(leaf)]
            note([tensor for tensor in others if fake_within(tensor) is not None])
            self.has_unknown_subclass |= any(tensor.grad_fn and fake_within(tensor) is None for tensor in others)

    def _watched(self, operator: Operator, args: Sequence[Any], kwargs: Any, adapter: TensorAdapter) -> Any:
        self._note_operands(leaf for leaf in leaves((tuple(args), kwargs)) if isinstance(leaf, FakeTensor))
        result = self._unwatched(operator, args, kwargs, adapter)
        made = [leaf for leaf in leaves(result) if isinstance(leaf, FakeTensor)]
        self._note_results(made)
        if operator.returns is Returns.NEW:
            self.storages.update(tensor._handle.value.storage for tensor in made)
        return result

    def _note_operands(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self.found or (id(tensor) in self._made and self._made[id(tensor)]() is tensor):
                continue
            storage = handle_within(tensor).value.storage
            if storage in self.storages:
                self._note_results([tensor])
                continue
            self.found[id(tensor)] = tensor
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                self.weight_bytes += int(storage.nbytes)

    def _note_results(self, tensors: Iterable[Tensor]) -> None:
        self._made |= {id(tensor): weakref.ref(tensor) for tensor in tensors if id(tensor) not in self.found}

    def _pack(self, tensor: Tensor) -> _Saved:
        fake = fake_within(tensor)
        self._saved.append(
            _Saved(tensor.detach(), Tensor.detach) if fake is None else _Saved(fake._handle, wrap_like(tensor))
        )
        return self._saved[-1]

    def hand_saved_tensors_on(self) -> None:
        """For a region that stays eager inside a checkpoint, say, which has not heard of them yet."""
        if (hooks := torch_private.saved_tensor_hooks()) is not None:
            pack, unpack = hooks
            for saved in self._saved:
                saved.packed, saved.unpack = pack(saved.unpack(saved.packed)), unpack

    def undo_since(self, position: int) -> None:
        """Forget the calls from a position of the tape on, as they are about to be made again."""
        dropped = {value.storage for node in self.recorder.take_back(position) for value in node.outputs}
        kept = {value.storage for node in self.tape[self.start :] for value in node.outputs}
        self.storages -= dropped - kept
