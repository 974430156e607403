"""Finding our operator for one of PyTorch's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...core import forms
from ...core.operators import Operator
from ...core.registry import canonical_name, find
from ...runtime.errors import UnsupportedOpError
from ...torch_private import OpOverload, OpOverloadPacket, schema_of
from .autocast import POLICIES
from .modelled_device import on_cuda
from .overrides import computed_into, decomposition, is_composite
from .queries import QUERIES

# Dispatch has a case of its own for each of these.
_SPECIAL = ("copy_", "lift_fresh", "_efficientzerotensor")
# Makes an operator for an overload of `torch.library`, given our name for it, if that is possible.
CustomOperators = Callable[[str, OpOverload], Operator | None]


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """How to carry out an overload: by a rule, or else by a function of its arguments."""

    overload: OpOverload  # kept so that its `id` stays its own
    operator: Operator | None = None
    function: Callable[..., Any] | None = None
    # The keyword arguments that together make the rule's `out`.
    out_names: tuple[str, ...] = ()
    returns_nothing: bool = False
    # The function only reads a layout.
    is_query: bool = False
    # CUDA's autocast has a policy for it.
    is_autocast: bool = False
    # It may be given a `torch.Generator`.
    takes_generator: bool = False
    # Options of the functional overload, such as dtype, that the tensor given as `out` decides.
    settled_by_out: tuple[str, ...] = ()
    # None of the above needs attention.
    is_plain: bool = False


@dataclass
class SparseOperators:
    """What `sparse/` tells dispatch. It builds on fake tensors, so it is handed in."""

    # The overloads that it knows.
    names: set[str]
    # Gives the function that carries an overload out where an operand or the result is sparse.
    caller: Callable[[OpOverload], Callable[..., Any]]


SPARSE = SparseOperators(set(), lambda overload: overload)
# Each gives the function that carries out an overload of its own namespaces, such as a collective, or else None.
NAMESPACE_HANDLERS: list[Callable[[OpOverload], Callable[..., Any] | None]] = []


def name_of(overload: OpOverload) -> str:
    """Such as `add.Tensor`, or `mylib::blur` for a custom operator."""
    return canonical_name(overload.name())


def route_for(overload: OpOverload, custom_operator: CustomOperators) -> Route:
    """The route of an overload. `UnsupportedOpError` if there is none."""
    name = name_of(overload)
    if name in QUERIES:
        return Route(overload=overload, function=QUERIES[name], is_query=True)
    if (operator := find(name)) is not None:
        return _by_rule(overload, operator)
    if name in SPARSE.names:
        return Route(overload=overload, function=SPARSE.caller(overload))
    if is_composite(overload):
        # Under inference mode, autograd has not taken composites such as `linear` apart.
        return Route(overload=overload, function=on_cuda(name, decomposition(name, overload)))
    for function_for in NAMESPACE_HANDLERS:
        if (function := function_for(overload)) is not None:
            return Route(overload=overload, function=function)
    if overload.namespace == "profiler" or _asks_about_library(overload):
        return Route(overload=overload, function=overload, is_query=True)
    if overload.namespace != "aten" and (operator := custom_operator(name, overload)) is not None:
        return _by_rule(overload, operator)
    out_names = _out_names(overload)
    if out_names and (base := _functional_variant(overload)) is not None:
        return _by_rule(overload, forms.out_form(base, name))
    if out_names == ("out",) and overload.namespace == "aten":
        return Route(overload=overload, function=partial(computed_into, overload.overloadpacket))
    raise UnsupportedOpError.of(name)


def _asks_about_library(overload: OpOverload) -> bool:
    """Whether it takes nothing and returns a plain value, such as the CUDA that torchvision was built with."""
    schema = schema_of(overload)
    return not schema.arguments and {str(result.type) for result in schema.returns} in ({"int"}, {"bool"}, {"str"})


def _by_rule(overload: OpOverload, operator: Operator) -> Route:
    name, schema = name_of(overload), schema_of(overload)
    arguments = schema.arguments
    out_names = tuple([argument.name for argument in arguments if argument.is_out])
    has_one_out = out_names == ("out",)
    returns_nothing, is_autocast = not schema.returns, name in POLICIES
    takes_generator = "generator" in [argument.name for argument in arguments]
    return Route(
        overload=overload,
        operator=operator,
        takes_generator=takes_generator,
        out_names=() if has_one_out else out_names,
        returns_nothing=returns_nothing,
        is_autocast=is_autocast,
        settled_by_out=_options_settled_by_out(overload.overloadpacket) if has_one_out else (),
        is_plain=not (out_names or returns_nothing or is_autocast or takes_generator or name in _SPECIAL),
    )


def _out_names(overload: OpOverload) -> tuple[str, ...]:
    return tuple(each.name for each in schema_of(overload).arguments if each.is_out)


def _overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    return [getattr(packet, name) for name in packet.overloads()]


def _options_settled_by_out(packet: OpOverloadPacket) -> tuple[str, ...]:
    """Factories and most reductions compute in the dtype of `out`. Norms have a real `out` for a complex dtype."""
    if packet.__name__ in ("sum", "nansum", "prod", "cumsum", "cumprod", "mean"):
        return ("dtype",)
    parameters = {argument.name for each in _overloads(packet) for argument in schema_of(each).arguments}
    is_factory = "pin_memory" in parameters and packet.__name__ != "normal"
    return ("dtype", "device") if is_factory else ()


def _functional_variant(overload: OpOverload) -> Operator | None:
    """The overload with the same arguments but for `out`, and for the options that `out` settles."""

    def arguments(each: OpOverload) -> list[tuple[str, str]]:
        implied = ("dtype", "layout", "device", "pin_memory")
        inputs = [arg for arg in schema_of(each).arguments if not arg.is_out]
        return [(arg.name, str(arg.type)) for arg in inputs if not (arg.kwarg_only and arg.name in implied)]

    for variant in _overloads(overload.overloadpacket):
        if not _out_names(variant) and arguments(variant) == arguments(overload) and (found := find(name_of(variant))):
            return found
    return None
