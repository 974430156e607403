"""The modelled card, as a user's file sees it while it is imported.

Many files pick their device at the top, by `torch.cuda.is_available()`. Their other statements must get real values,
since they may read data or write files. So what they send to the card stays on the host until the import has ended.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ...runtime.locations import is_own_file
from ...runtime.patching import Patch, Patcher, interceptor
from ...symbolic import UndecidedError
from ...torch_private import PARSE_TO
from ..cuda import runtime
from .mode import FakeMode, fake_mode, fake_weights


def _is_device(item: object) -> bool:
    return isinstance(item, str | torch.device)


def _names_card(item: object) -> bool:
    return _is_device(item) and str(item).partition(":")[0] == "cuda"


def _load_on_host(original: Callable[..., Any], file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(file, "cpu" if _names_card(map_location) else map_location, *args, **kwargs)


def _set_default(original: Callable[[Any], None], default: Any) -> None:
    """Refuse the card as the default of new tensors, which would outlast the import."""
    if "cuda" in str(default):
        raise UndecidedError("a modelled GPU cannot be the default device")
    original(default)


_PATCHES = [
    *runtime.PATCHES,
    Patch(torch, "load", _load_on_host),
    Patch(torch, "set_default_device", _set_default),
    Patch(torch, "set_default_tensor_type", _set_default),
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

    def belongs_on_card(self, item: Any) -> bool:
        return bool(self._storages) and _is_plain(item) and StorageWeakRef(item.untyped_storage()) in self._storages

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is getattr(*PARSE_TO):
            # `Module.to` reads its arguments with this, and then passes the device to each tensor.
            return function(*args, **kwargs)
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            function, args, kwargs = torch.Tensor.to, (args[0], function.__name__), {}
        if function is torch.Tensor.to and (named := list(filter(_is_device, [*args[1:], kwargs.get("device")]))):
            is_on_card = _names_card(named[0])
            args = [args[0], *["cpu" if _names_card(arg) else arg for arg in args[1:]]]
            # A transfer gives a storage of its own, which tells the two sides apart.
            kwargs = kwargs if is_on_card == self.belongs_on_card(args[0]) else {**kwargs, "copy": True}
        else:
            is_on_card = _names_card(kwargs.get("device")) or any(map(self.belongs_on_card, args))
        if _names_card(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        result = function(*args, **kwargs)
        if is_on_card and _is_plain(result) and not any(result is arg for arg in args):
            self._storages.add(StorageWeakRef(result.untyped_storage()))
        return result


def _is_plain(item: Any) -> bool:
    return type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout is torch.strided


@contextmanager
def card_on_import() -> Iterator[None]:
    """Show the chosen card to the user's files. Their globals that were sent to it then become fake tensors."""
    before, kept = dict(sys.modules), _KeptOnHost()
    token = _is_importing.set(True)
    try:
        with _PATCHER.applied(), kept:
            yield
    finally:
        _is_importing.reset(token)
    imported = [module for name, module in list(sys.modules.items()) if module is not before.get(name)]
    namespaces = [getattr(module, "__dict__", {}) for module in imported]
    with fake_mode() as mode:
        for namespace in namespaces:
            if is_own_file(namespace.get("__file__")):
                _move_globals(namespace, kept, mode)


def _move_globals(namespace: dict[str, Any], kept: _KeptOnHost, mode: FakeMode) -> None:
    for name, item in list(namespace.items()):
        if kept.belongs_on_card(item):
            namespace[name] = mode.fake(item).cuda()
        elif isinstance(item, torch.nn.Module) and any(map(kept.belongs_on_card, item.parameters())):
            fake_weights(item, mode)
            item.cuda()
