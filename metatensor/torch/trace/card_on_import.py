"""The modelled card, as a user's file sees it while it is imported.

Many files pick their device at the top, by `torch.cuda.is_available()`. Their other statements must get real values,
since they may read data or write files. So what they send to the card stays on the host until the import has ended.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ...core.trees import leaves
from ...graph.structure import KEEP, Rebuilder
from ...runtime.locations import is_own_file
from ...runtime.patching import Patch, Patcher, interceptor
from ...torch_private import PARSE_TO, chosen_device, device_factories
from ..cuda import runtime
from .mode import FakeMode, fake_mode, fake_weights

_CARD = torch.device("cuda", 0)
# What a tensor on the card answers, by the getter of the attribute.
_ON_CARD = {
    getattr(torch.Tensor, name).__get__: answer
    for name, answer in {"device": _CARD, "is_cuda": True, "is_cpu": False}.items()
}
# A package's module is imported once, and may be the target many times.
_default_devices: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


def _is_device(item: object) -> bool:
    return isinstance(item, str | torch.device)


def _names_card(item: object) -> bool:
    return _is_device(item) and str(item).partition(":")[0] == "cuda"


def _load_on_host(original: Callable[..., Any], file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(file, "cpu" if _names_card(map_location) else map_location, *args, **kwargs)


def _get_default_device(original: Callable[[], torch.device]) -> torch.device:
    return _CARD if _names_card(chosen_device()) else original()


def set_default_type(original: Callable[[Any], None], kind: Any) -> None:
    """`torch.set_default_tensor_type` without a driver: a type of CUDA's makes the card the default device."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)


_PATCHES = [
    *runtime.PATCHES,
    Patch(torch, "load", _load_on_host),
    Patch(torch, "get_default_device", _get_default_device),
    Patch(torch, "set_default_tensor_type", set_default_type),
]
# A library that is imported meanwhile may keep a patched function, which must then act as the original.
_is_importing = ContextVar("is_importing", default=False)
_PATCHER = Patcher(
    [patch for patch in _PATCHES if hasattr(patch.owner, patch.name)],
    intercept=partial(interceptor, is_active=_is_importing.get),
)


class _KeptOnHost(TorchFunctionMode):
    """Computes on the host what belongs on the card, and notes the storages of those tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: set[StorageWeakRef] = set()

    @property
    def has_tensors(self) -> bool:
        return bool(self._storages)

    def belongs_on_card(self, item: Any) -> bool:
        return self.has_tensors and _is_plain(item) and StorageWeakRef(item.untyped_storage()) in self._storages

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is getattr(*PARSE_TO):
            # `Module.to` reads its arguments with this, and then passes the device to each tensor.
            return function(*args, **kwargs)
        # Libraries hear the truth, or they would call CUDA's kernels.
        if function in _ON_CARD and self.belongs_on_card(args[0]) and is_own_file(sys._getframe(1).f_code.co_filename):
            return _ON_CARD[function]
        if kwargs.get("device") is None and _names_card(chosen_device()) and function in device_factories():
            kwargs = {**kwargs, "device": _CARD}
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            function, args, kwargs = torch.Tensor.to, (args[0], function.__name__), {}
        if function is torch.Tensor.to and (named := list(filter(_is_device, [*args[1:], kwargs.get("device")]))):
            is_on_card = _names_card(named[0])
            args = [args[0], *["cpu" if _names_card(arg) else arg for arg in args[1:]]]
            # A transfer gives a storage of its own, which tells the two sides apart.
            kwargs = kwargs if is_on_card == self.belongs_on_card(args[0]) else {**kwargs, "copy": True}
        else:
            device = kwargs.get("device")
            is_on_card = any(map(self.belongs_on_card, leaves(args))) if device is None else _names_card(device)
        if _names_card(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        result = function(*args, **kwargs)
        if is_on_card:
            parts = result if isinstance(result, tuple | list) else [result]
            made = [part for part in parts if _is_plain(part) and not any(part is arg for arg in args)]
            self._storages.update(StorageWeakRef(tensor.untyped_storage()) for tensor in made)
        return result


def _is_plain(item: Any) -> bool:
    return type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout is torch.strided


@contextmanager
def card_on_import() -> Iterator[None]:
    """Show the chosen card to the user's files. What they sent to it then becomes fake tensors."""
    before, kept, earlier = dict(sys.modules), _KeptOnHost(), chosen_device()
    token = _is_importing.set(True)
    try:
        with _PATCHER.applied(), kept:
            yield
    finally:
        _is_importing.reset(token)
        # Our own tensors must stay on the host, so the card is the default only where the user's code runs.
        if _names_card(default := chosen_device()) and default != earlier:
            torch.set_default_device(earlier)
    imported = [module for name, module in list(sys.modules.items()) if module is not before.get(name)]
    own = [module for module in imported if is_own_file(getattr(module, "__dict__", {}).get("__file__"))]
    if _names_card(default):
        _default_devices.update(dict.fromkeys(own, str(default)))
    if kept.has_tensors:
        with fake_mode() as mode:
            mover = _Mover(kept, mode)
            for module in own:
                mover.move_items(vars(module))


def default_device_of(module: ModuleType) -> str | None:
    """The card that became the default device while a module was imported, if one did."""
    return _default_devices.get(module)


class _Mover:
    """Replaces the tensors that belong on the card by fake ones there, wherever the user's globals hold them."""

    def __init__(self, kept: _KeptOnHost, mode: FakeMode) -> None:
        self._kept, self._mode = kept, mode
        self._rebuild = Rebuilder(self._moved)

    def move_items(self, table: dict[str, Any]) -> None:
        table.update({name: self._rebuild(item) for name, item in list(table.items()) if not name.startswith("__")})

    def _moved(self, item: Any, path: str) -> Any:
        """Modules, classes and functions are changed in place, since much else refers to them."""
        if isinstance(item, torch.Tensor):
            moved = self._mode.fake(item).cuda() if self._kept.belongs_on_card(item) else item
            self._rebuild.done[id(item)] = item, moved
            return moved
        if not isinstance(item, torch.nn.Module | type | FunctionType):
            return KEEP
        self._rebuild.done[id(item)] = item, item
        if isinstance(item, torch.nn.Module):
            self._move_module(item)
        elif isinstance(item, FunctionType):
            self._move_function(item)
        elif is_own_file(getattr(sys.modules.get(item.__module__), "__file__", None)):
            self._move_class(item)
        return item

    def _move_module(self, module: torch.nn.Module) -> None:
        if any(map(self._kept.belongs_on_card, [*module.parameters(), *module.buffers()])):
            fake_weights(module, self._mode)
            module.cuda()
        self.move_items(vars(module))

    def _move_class(self, kind: type) -> None:
        for name, item in list(vars(kind).items()):
            if (moved := self._rebuild(item)) is not item:
                setattr(kind, name, moved)

    def _move_function(self, function: FunctionType) -> None:
        if not is_own_file(function.__code__.co_filename):
            return
        function.__defaults__ = self._rebuild(function.__defaults__)
        function.__kwdefaults__ = self._rebuild(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            # A cell may be empty.
            with suppress(ValueError):
                cell.cell_contents = self._rebuild(cell.cell_contents)
