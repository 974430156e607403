"""Rules for `torch.library` operators, made from the fakes that they register."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.utils.flop_counter import flop_registry

from ...core.checks import scratch, value_dependent_size
from ...core.dtypes import DType
from ...core.layout import Layout
from ...core.operators import Operator
from ...core.tape import Node, Storage, allocate, has_handle
from ...core.trees import layouts_in, leaves, map_leaves
from ...runtime.errors import DTypeError
from ...runtime.locations import is_own_file
from ...symbolic import Size
from ...torch_private import (
    META_KEY,
    OpOverload,
    fake_context,
    has_kernel,
    kernels_of,
    python_body,
    registered_fake,
    schema_of,
)
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import Recorder, current
from .conversion import TORCH_DTYPES
from .symbols import term_of, to_torch


def custom_operator(
    name: str, overload: OpOverload, adapter: TensorAdapter, intercepting: Callable[[], AbstractContextManager[None]]
) -> Operator | None:
    """An operator whose rule runs the overload's registered fake, or None if it has none.

    The fake gets its tensors from `adapter`, and runs inside `intercepting()` so that those it makes are fake too.
    """
    fake = registered_fake(overload) or _meta_kernel(overload)
    if fake is None:
        return None
    body = python_body(overload)
    # A library's body may hand its pointers to compiled code.
    counts_body = is_own_file(getattr(getattr(body, "__code__", None), "co_filename", None))
    # The FLOPs of the body, by its operands.
    counted: dict[tuple[Layout, ...], int] = {}

    def rule(*args: Any, **kwargs: Any) -> Any:
        context = SimpleNamespace(new_dynamic_size=_new_dynamic_size, create_unbacked_symint=_new_dynamic_size)
        # Off the tape: what the fake calls only describes the result.
        with Recorder(None, current().decider).activated(), intercepting(), fake_context(lambda: context):
            own_args, own_kwargs = map_leaves(partial(_for_fake, adapter), (args, kwargs))
            results = map_leaves(_from_fake, _results_of(fake, body, own_args, own_kwargs))
        operands = tuple(layouts_in((args, kwargs)))
        if body is not None and counts_body and not any(layout.symbols for layout in operands):
            with intercepting():
                counted[operands], peak = _cost_of_body(body, args, kwargs, adapter)
            made = [layout.nbytes for layout in layouts_in(results)]
            scratch(max(peak - sum(nbytes for nbytes in made if isinstance(nbytes, int)), 0))
        return results

    def flops_of_body(*args: Any, **kwargs: Any) -> int:
        return counted.get(tuple(layouts_in((args, kwargs))), 0)

    arguments = schema_of(overload).arguments
    parameters = [inspect.Parameter(each.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in arguments]
    rule.__signature__ = flops_of_body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    written = tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    flops = _registered_flops(overload, parameters) or (flops_of_body if counts_body else None)
    return Operator(name, rule, mutates=written, flops=flops)


def _cost_of_body(body: Callable[..., Any], args: Any, kwargs: Any, adapter: TensorAdapter) -> tuple[int, int]:
    """The FLOPs of an operator's Python code, and the most bytes that it holds, its results included.

    It is traced on a tape of its own. Code that needs values counts as far as it gets.
    """
    tape: list[Node] = []
    recorder, outer = Recorder.with_assumptions(tape, None, adapter.folder), current().memory
    recorder.memory.card, recorder.memory.schedules_regions = outer.card, outer.schedules_regions
    with suppress(Exception), recorder.activated():
        own_args, own_kwargs = map_leaves(partial(_for_fake, adapter), (args, kwargs))
        body(*own_args, **own_kwargs)
    counts = [node.call.evaluate(count) for node in tape if (count := node.call.operator.flops)]
    return sum(count for count in counts if isinstance(count, int)), _peak_of(tape)


def _peak_of(tape: list[Node]) -> int:
    """The most bytes of the storages that the calls make."""
    live: dict[Storage, int] = {}
    peak = 0
    for node in tape:
        made = {value.storage for value in node.outputs} - {value.storage for value in node.inputs}
        live |= {storage: storage.nbytes for storage in made if isinstance(storage.nbytes, int)}
        peak = max(peak, sum(live.values()))
        for storage in node.frees:
            live.pop(storage, None)
    return peak


def _results_of(fake: Callable[..., Any], body: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
    """Call the fake, or else the operator's own Python code.

    A fake only ever meets PyTorch's fake tensors, which let some faults pass, such as a product of two dtypes.
    """
    try:
        return fake(*args, **kwargs)
    except DTypeError as refusal:
        if body is None:
            raise
        try:
            return body(*args, **kwargs)
        except Exception:
            raise refusal from None


def _meta_kernel(overload: OpOverload) -> Callable[..., Any] | None:
    """Make a fake of a kernel for the meta device, which is how torchvision describes most of its operators."""
    if not has_kernel(overload.name(), META_KEY):
        return None

    def fake(*args: Any, **kwargs: Any) -> Any:
        device = next((leaf.device for leaf in leaves((args, kwargs)) if has_handle(leaf)), "meta")  # type: ignore[attr-defined]
        # Such a kernel may name the meta device for its results, where it means that of the operands.
        results = kernels_of(overload)(META_KEY, *args, **kwargs)
        return map_leaves(lambda leaf: leaf.to(device) if has_handle(leaf) else leaf, results)  # type: ignore[attr-defined]

    return fake


def _registered_flops(overload: OpOverload, parameters: list[inspect.Parameter]) -> Callable[..., Size] | None:
    """The formula that `register_flop_formula` has for an operator. It takes shapes in place of tensors."""
    formula = flop_registry.get(overload.overloadpacket)
    if formula is None:
        return None

    def flops(*args: Any, **kwargs: Any) -> Any:
        named = signature.bind(*args, **kwargs).arguments
        *shapes, result = map_leaves(lambda leaf: leaf.shape if isinstance(leaf, Layout) else leaf, [*named.values()])
        return formula(*shapes, out_val=result)

    signature = inspect.Signature([*parameters, inspect.Parameter("result", inspect.Parameter.POSITIONAL_OR_KEYWORD)])
    flops.__signature__ = signature  # type: ignore[attr-defined]
    return flops


def _for_fake(adapter: TensorAdapter, leaf: object) -> object:
    if isinstance(leaf, Layout):
        return adapter.wrap(allocate(leaf))
    if isinstance(leaf, DType):
        return TORCH_DTYPES[leaf]
    return to_torch(leaf)


def _from_fake(leaf: object) -> object:
    return leaf._handle.value.layout if has_handle(leaf) else term_of(leaf)


def _new_dynamic_size(*, min: int = 0, max: int | None = None) -> object:
    return to_torch(value_dependent_size(max, min))
