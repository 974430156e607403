"""Running a rule once and keeping its answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..symbolic import Term
from ..symbolic.scope import Decider
from .checks import RuleEffects, effects
from .dtypes import DType
from .layout import Layout
from .operators import Operator, Returns
from .tape import Call, Value
from .trees import layouts_in, map_leaves

# The values of `Call.path`: dispatch has a short path for each but the first.
GENERAL, ONE_NEW, ONE_VIEW, SEVERAL_NEW = range(4)


def named_arguments(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every argument that was passed, in order, with its parameter's name or else its position."""
    names = operator.schema.positional
    for position, arg in enumerate(args):
        yield names[position] if position < len(names) else f"argument {position}", arg
    yield from kwargs.items()


def resolve(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], decider: Decider) -> Call:
    """Apply the operator's rule to arguments that have layouts in place of tensors."""
    call = Call()
    call.operator, call.args, call.kwargs = operator, args, kwargs
    declared = RuleEffects()
    token = effects.set(declared)
    try:
        given_args, given_kwargs = simplified((args, kwargs), decider)
        call.result = simplified(operator.rule(*given_args, **given_kwargs), decider)
    finally:
        effects.reset(token)
    call.scratch, call.binds, call.computed = declared.scratch, tuple(declared.binds), None
    call.layouts = tuple(layouts_in(call.result))
    if operator.base is not None:
        plain = {name: arg for name, arg in given_kwargs.items() if name != "out"}
        call.computed = call.result if call.binds else operator.root.rule(*given_args, **plain)
    find_roles(call, declared.writes)
    return call


def may_follow_default(call: Call, inputs: list[Value], default: DType) -> bool:
    """Whether a result has the default dtype, or is complex, without an operand of the same dtype."""
    for layout in call.layouts:
        dtype = layout.dtype
        if (dtype is default or dtype.is_complex) and dtype not in [value.layout.dtype for value in inputs]:
            return True
    return False


def simplified(tree: Any, decider: Decider) -> Any:
    """A tree of arguments or results with its sizes in their simplest form under the decider's assumptions."""

    def simplify(leaf: Any) -> Any:
        if type(leaf) is Layout:
            return leaf.map_sizes(decider.simplify)
        return decider.simplify(leaf) if isinstance(leaf, Term) else leaf

    return map_leaves(simplify, tree) if decider.rewrites_sizes else tree


def find_roles(call: Call, writes: bool) -> None:
    """Fill in which tensors a call writes to and returns, and which path through dispatch it takes."""
    operator, returns = call.operator, call.operator.returns
    call.written = call.targets = ()
    call.in_try = False
    if operator.mutates and (writes or returns is Returns.OUT):
        arguments = named_arguments(operator, call.args, call.kwargs)
        owners = [name for name, arg in arguments for _ in layouts_in(arg)]
        call.written = tuple(index for index, name in enumerate(owners) if name in operator.mutates)
        call.targets = tuple(index for index, name in enumerate(owners) if name == "out")
    if returns in (Returns.SELF, Returns.REBOUND):
        call.targets = (0,)
    elif returns is not Returns.OUT:
        call.targets = ()
    is_special = operator.random or operator.uninitialized or operator.ignores_first or operator.unchecked_layout
    call.path, call.nbytes = GENERAL, 0
    if is_special or call.written or call.binds:
        return
    if type(call.result) is Layout and returns is Returns.NEW:
        call.path, call.nbytes = ONE_NEW, call.result.storage_bytes
    elif type(call.result) is Layout and returns is Returns.VIEW:
        call.path = ONE_VIEW
    elif type(call.result) is tuple and returns is Returns.NEW and len(call.result) == len(call.layouts):
        call.path = SEVERAL_NEW
