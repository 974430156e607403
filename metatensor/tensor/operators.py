"""`mt.ops`: every operator by its ATen name."""

from __future__ import annotations

from typing import Any

from ..core.devices import as_device
from ..core.dtypes import as_dtype
from ..core.operators import Operator, Returns
from ..core.registry import all_operators, find, operator, overloads_of
from ..core.schema import Takes
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from .adapter import ADAPTER, apply

_TENSORS = Takes.TENSOR | Takes.TENSOR_LIST
_DTYPES = Takes.DTYPE, Takes.DTYPE | Takes.NONE


class NoSuchOperatorError(UnsupportedOpError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


class Op:
    """One operator, such as `ops.add.Tensor`, or all overloads of one, such as `ops.add`."""

    def __init__(self, name: str, is_exact: bool = False) -> None:
        self.name, self._is_exact = name, is_exact
        self._chosen: dict[Any, Operator] = {}

    def __repr__(self) -> str:
        return self.name

    @property
    def stem(self) -> str:
        """The name without its overload."""
        return self.name.partition(".")[0]

    def __getattr__(self, overload: str) -> Op:
        name = self.name if overload == "default" else f"{self.name}.{overload}"
        if overload.startswith("__") or find(name) is None:
            raise NoSuchOperatorError.of(name)
        return Op(name, is_exact=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = *map(type, args), *[(name, type(arg)) for name, arg in kwargs.items()]
        op = operator(self.name) if self._is_exact else self._chosen.get(key)
        if op is None:
            op = self._chosen[key] = self._choose(args, kwargs)
        return apply(op, *_as_kernels_take_them(op, args, kwargs))

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operator:
        fitting = overloads_of(self.name, lambda op: _fits(op, args, kwargs))
        if not fitting:
            names = ", ".join(op.name for op in overloads_of(self.name))
            raise ArgumentTypeError(f"these arguments fit none of: {names}")
        has_numbers = any(not isinstance(arg, ADAPTER.tensor_type) for arg in args[:2])

        def misfit(op: Operator) -> tuple[int, bool]:
            # A rule may accept keywords that it ignores, but the overload that names them is meant.
            return len(kwargs.keys() - op.schema.parameters.keys()), ("Scalar" in op.name) != has_numbers

        return min(fitting, key=misfit)


def _fits(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if (op.returns is Returns.OUT) != ("out" in kwargs):
        return False
    schema = op.schema
    try:
        bound = schema.signature.bind(*args, **{name: arg for name, arg in kwargs.items() if name != "out"})
    except TypeError:
        return False
    for name, arg in bound.arguments.items():
        parameter = schema.parameters[name]
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and not _may_take(schema.takes[name], arg):
            return False
    return True


def _may_take(takes: Takes, arg: Any) -> bool:
    """Whether a parameter may take an argument, as far as that tells overloads apart. The rule judges the rest."""
    if isinstance(arg, ADAPTER.tensor_type) or (hasattr(arg, "__array_interface__") and arg.ndim):
        return bool(takes & _TENSORS)
    if isinstance(arg, list | tuple):
        return takes not in (Takes.TENSOR, Takes.INTEGER, Takes.DTYPE)
    if arg is None:
        return takes != Takes.TENSOR
    return takes == Takes.NONE or bool(takes & (Takes.NUMBER | Takes.DTYPE | Takes.STRING))


def _as_kernels_take_them(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Normalise arguments: by position where possible, with lists for sequences, and dtypes and devices parsed."""
    schema = op.schema
    given, kwargs = list(args), dict(kwargs)
    while any(name in kwargs for name in schema.positional[len(given) :]):
        following = schema.parameters[schema.positional[len(given)]]
        given.append(kwargs.pop(following.name, following.default))
    for position, (name, arg) in enumerate(zip(schema.positional, given)):
        if arg is not None and schema.takes[name] in _DTYPES:
            given[position] = as_dtype(arg)
    for name, parse in ("dtype", as_dtype), ("device", as_device):
        if kwargs.get(name) is not None:
            kwargs[name] = parse(kwargs[name])
    return tuple(list(arg) if isinstance(arg, tuple) else arg for arg in given), kwargs


class Operators:
    """The type of `mt.ops`. Each attribute is an `Op`, as in `mt.ops.addmm(bias, x, weight)`."""

    def __getattr__(self, name: str) -> Op:
        if name.startswith("__") or not overloads_of(name):
            raise NoSuchOperatorError.of(name)
        found = vars(self)[name] = Op(name)
        return found

    def __dir__(self) -> list[str]:
        return sorted({op.name.partition(".")[0] for op in all_operators()})


ops = Operators()
