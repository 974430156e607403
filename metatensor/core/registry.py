"""The registry of operators, and `rule`, which adds to it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..runtime.errors import UnsupportedOpError
from . import forms
from .operators import Operator, Returns, Rule

RuleT = TypeVar("RuleT", bound=Rule)
ENTRY_POINT_GROUP = "metatensor.rules"
_operators: dict[str, Operator] = {}
_loading = threading.RLock()
_loaded: set[str] = set()
_built_in_loaders: list[Callable[[], None]] = []
_built_in: set[Operator] = set()


def register(operator: Operator) -> Operator:
    """Add an operator. A later registration of a name replaces the earlier one."""
    _load("built-in", _import_built_in)
    _operators[operator.name] = operator
    return operator


def rule(
    *names: str, view: bool = False, inplace: bool = False, out: bool | str = False, copy: bool = False, **traits: Any
) -> Callable[[RuleT], RuleT]:
    """Register a function from layouts to layouts as the rule of the named operators.

    `view` says that the results are views of the first tensor. `inplace`, `out` and `copy` also register
    `name_`, `name.out` (or the name given) and `name_copy`, which inherit the traits.

    `traits` are fields of `Operator`, such as `mutates`, `random`, `flops` and `is_product`.
    docs/adding-operators.md lists them.
    """
    traits.setdefault("returns", Returns.VIEW if view else Returns.NEW)

    def decorate(function: RuleT) -> RuleT:
        for name in names:
            base = register(Operator(canonical_name(name), function, **traits))
            if inplace:
                register(forms.inplace_form(base))
            if out:
                register(forms.out_form(base, out if isinstance(out, str) else None))
            if copy:
                register(forms.copy_form(base))
        return function

    return decorate


def mark_built_in() -> None:
    """Note that the operators so far are the package's own. Any other's registration waits for these."""
    _built_in.update(_operators.values())


def is_built_in(operator: Operator) -> bool:
    """False for a plug-in's operator, even one that has taken over a built-in name."""
    return operator.root in _built_in


def canonical_name(name: str) -> str:
    """`aten::add.Tensor` as `add.Tensor`, and `aten.relu.default` as `relu`."""
    return name.removeprefix("aten::").removeprefix("aten.").removesuffix(".default")


def find(name: str) -> Operator | None:
    """The operator of this name, if any. Installed packages are searched only for a name that is not built in."""
    _load("built-in", _import_built_in)
    if name not in _operators:
        _load("installed", _import_installed)
    return _operators.get(name)


def operator(name: str) -> Operator:
    """As `find`, but an unknown name raises `UnsupportedOpError`."""
    found = _operators.get(name) or find(name)
    if found is None:
        raise UnsupportedOpError.of(name)
    return found


def all_operators(installed: bool = True) -> list[Operator]:
    """Every operator, sorted by name. `installed` first loads the rules of installed packages."""
    _load("built-in", _import_built_in)
    if installed:
        _load("installed", _import_installed)
    return sorted(_operators.values(), key=lambda each: each.name)


def overloads_of(stem: str, wanted: Callable[[Operator], bool] = bool) -> list[Operator]:
    """The wanted operators named `stem` or `stem.overload`, sorted by name.

    As with `find`, installed packages are searched only if need be: that takes longer than most traces.
    """
    for what, importer in ("built-in", _import_built_in), ("installed", _import_installed):
        _load(what, importer)
        alike = [name for name in list(_operators) if stem in name]
        named = sorted(name for name in alike if name == stem or name.startswith(f"{stem}."))
        if found := [_operators[name] for name in named if wanted(_operators[name])]:
            break
    return found


def _load(what: str, importer: Callable[[], None]) -> None:
    with _loading:
        if what not in _loaded:
            _loaded.add(what)
            try:
                importer()
            except BaseException:
                _loaded.discard(what)
                raise


def set_built_in_loader(loader: Callable[[], None]) -> None:
    """Say how to register the built-in rules, which lie above this layer. It is called when one is first needed."""
    _built_in_loaders[:] = [loader]


def _import_built_in() -> None:
    (loader,) = _built_in_loaders
    loader()


def _import_installed() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        entry.load()
