"""Parameters that come into being during a trace, as when the function builds or loads its model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

import torch

from ...core.memory_annotations import PARAMETERS, TEMPORARIES, Label
from ...core.tape import has_handle
from ...graph.structure import join
from ...runtime.patching import Patch
from ...torch_private import local_shard, no_python_dispatch
from ...tracing.dispatch import Recorder
from ..engine.fake_tensor import FakeTensor, constant
from ..engine.trace_state import trace_state
from ..module_copies import path_of


class NewParameters:
    """Labels their storages. A parameter keeps its name when it gets new data, so that it is counted once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By `id`. They must be freed when eager would free them.
        self.alive: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._count = 0

    def add(self, parameter: torch.Tensor, known_name: str) -> None:
        """Note a new parameter, or one that has a new storage. Only a weight of the traced model has a name yet."""
        memory, shard = self._recorder.memory, local_shard(parameter)
        assert isinstance(shard, FakeTensor)
        storage = self._recorder.own(shard._handle).value.storage
        if storage in memory.labels and memory.labels[storage].kind == TEMPORARIES:
            # FSDP makes a parameter for each whole weight that it gathers.
            return
        if id(parameter) not in self.alive:
            self.alive[id(parameter)] = parameter
            self._names[id(parameter)] = known_name or f"parameter{self._count}"
            self._count += 1
        self._recorder.label(shard, PARAMETERS, self._names[id(parameter)])
        if shard is not parameter:
            memory.logical_counts[storage] = parameter.numel()

    def name_of(self, parameter: torch.Tensor) -> str:
        if id(parameter) in self.alive:
            return self._names[id(parameter)]
        # A rank's optimizer has shards or copies, which were labelled with their parameters' names.
        label = self._recorder.memory.labels.get(parameter._handle.value.storage) if has_handle(parameter) else None
        return label.name if label is not None and label.kind == PARAMETERS else ""

    def name_after(self, copies: Iterable[torch.nn.Module]) -> None:
        """Give those that ended up in the traced model their names in it."""
        if not self._count:
            return
        paths: dict[str, str] = {}
        for module in copies:
            # Modules that were added during the trace are no copies, and have no path of their own.
            for name, parameter in module.named_parameters():
                if earlier := self.name_of(parameter):
                    paths.setdefault(earlier, join(path_of(module), name))
        labels = self._recorder.memory.labels
        for storage, label in labels.items():
            name, colon, suffix = label.name.partition(":")
            if name in paths:
                labels[storage] = Label(label.kind, paths[name] + colon + suffix)


def _new_parameter(
    original: Callable[..., torch.Tensor], cls: type, data: torch.Tensor | None = None, requires_grad: bool = True
) -> torch.Tensor:
    observer = trace_state().observer
    is_real = type(data) is torch.Tensor and data.layout is torch.strided and not data.is_quantized
    if observer is not None and cls is torch.nn.Parameter and data is not None and is_real:
        # As from a checkpoint. A real parameter could not be converted or moved to a modelled GPU.
        data = constant(data)
    made = original(cls, data, requires_grad)
    if observer is not None and isinstance(local_shard(made), FakeTensor):
        observer.on_parameter(made)
    return made


def _new_lazy_weight(original: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
    """A lazy layer's weight is an empty tensor of a class of its own, which a fake tensor cannot become."""
    with no_python_dispatch():
        return original(*args, **kwargs)


PATCHES = [
    Patch(torch.nn.Parameter, "__new__", _new_parameter),
    Patch(torch.nn.UninitializedParameter, "__new__", _new_lazy_weight),
    Patch(torch.nn.UninitializedBuffer, "__new__", _new_lazy_weight),
]
