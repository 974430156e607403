"""The global changes to PyTorch that are in force while fake tensors are made.

Most replace Python functions that would ask for a real GPU or a real number. In a thread that is not tracing, they act
as ever.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, partialmethod, wraps
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import torch_private
from ...core.checks import branch
from ...runtime.patching import Patch, Patcher, unpatched
from ...symbolic import reals
from ...tracing.blame import note_if_accident
from ...tracing.dispatch import current
from ..composites import packing
from ..cuda import attention as cuda_attention
from ..cuda import card_memory, runtime, streams
from ..distributed import dtensors
from ..engine.fake_tensor import FakeTensor
from ..engine.overrides import Replacement, register_composites
from ..engine.symbols import SYMBOLIC_TYPES, TorchNumber, term_of, to_torch
from ..engine.trace_state import end_step, trace_state
from ..hf import caches, experts, flash_attention
from ..sparse import construction as sparse_construction
from ..torchscript import interpreter
from ..torchscript import modules as script_modules
from . import (
    factories,
    flex_attention,
    higher_order,
    jagged,
    new_parameters,
    random_state,
    shortcuts,
    single_parts,
    size_arguments,
    stand_ins,
    triton_kernels,
)


def _clear_autocast_cache(original: Callable[[], None]) -> None:
    trace_state().autocast_cache.clear()
    original()


def _square_root(original: Callable[[TorchNumber], TorchNumber], number: TorchNumber) -> TorchNumber:
    if not isinstance(number, SYMBOLIC_TYPES):
        return original(number)
    root: TorchNumber = to_torch(reals.square_root(number.node.term))
    return root


def _logarithm(original: Callable[..., TorchNumber], number: TorchNumber, *base: float) -> TorchNumber:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return original(number, *base)
    natural: float = to_torch(reals.logarithm(number.node.term))
    return natural / math.log(*base) if base else natural


def _binary_logarithm(original: Callable[..., TorchNumber], number: TorchNumber) -> TorchNumber:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return original(number)
    binary: TorchNumber = to_torch(reals.logarithm(number.node.term, "log2"))
    return binary


def _attention(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """`is_causal=length > 1 and ...` may be a SymBool, which PyTorch's parser refuses."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    if getattr(args[0] if args else kwargs.get("query"), "is_nested", False):
        return jagged.attention(original, *args, **kwargs)
    # PyTorch gives zeros for an empty operand whatever the other shapes are, but only if it is known to be empty.
    for operand in [*args[:3], *map(kwargs.get, ("query", "key", "value"))]:
        if isinstance(operand, FakeTensor):
            branch(term_of(operand.numel() == 0), prefer=False)
    return original(*args, **kwargs)


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This call may be what imports Dynamo, as `torch.cond`'s is."""
    PATCHER.add_setup(_run_compiled_code_eagerly)
    return original(*args, **kwargs)


def _run_compiled_code_eagerly(undo: ExitStack) -> None:
    """Under a dispatch mode, Dynamo would give up on a compiled function for good."""
    undo.enter_context(torch.compiler.set_stance("force_eager"))


def _names_for_script(original: Callable[..., Any], function: Any) -> Any:
    """TorchScript compiles the source of the function that a stand-in covers, so it needs that one's globals."""
    is_stand_in = getattr(function, "__globals__", None) is globals()
    return original(function.__wrapped__ if is_stand_in else function)


def _new_mesh(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """DTensors come next."""
    PATCHER.add_setup(_set_up_dtensors)
    dtensors.with_real_ranks(original, *args, **kwargs)


def _set_up_dtensors(undo: ExitStack) -> None:
    PATCHER.add([*dtensors.patches(), *map(_patch_for, dtensors.replacements())])


def _set_up_caches(undo: ExitStack) -> None:
    PATCHER.add([*map(_patch_for, caches.replacements())])


def _set_up_experts(undo: ExitStack) -> None:
    PATCHER.add([*experts.patches(), *map(_patch_for, experts.replacements())])


def _set_up_flash_attention(undo: ExitStack) -> None:
    PATCHER.add([*map(_patch_for, flash_attention.replacements())])


def _set_up_flex_attention(undo: ExitStack) -> None:
    PATCHER.add([*map(_patch_for, flex_attention.replacements())])


def _set_up_triton(undo: ExitStack) -> None:
    PATCHER.add([*map(_patch_for, triton_kernels.replacements())])


_REPLACEMENTS = [
    Replacement(torch, "compile", _compile),
    Replacement(*torch_private.AUTOCAST_UNAVAILABLE, lambda original: False),
    Replacement(torch, "clear_autocast_cache", _clear_autocast_cache),
    Replacement(math, "sqrt", _square_root),
    Replacement(math, "log", _logarithm),
    Replacement(math, "log2", _binary_logarithm),
    Replacement(torch.nn.functional, "scaled_dot_product_attention", _attention),
    # A build with cuDNN would move a recurrent layer's weights into one buffer of the same size.
    Replacement(torch.nn.RNNBase, "flatten_parameters", lambda original, module: None),
    Replacement(*torch_private.SCRIPT_NAMES, _names_for_script),
    Replacement(DeviceMesh, "__init__", _new_mesh),
    *runtime.REPLACEMENTS,
    *card_memory.REPLACEMENTS,
    *streams.REPLACEMENTS,
    *cuda_attention.REPLACEMENTS,
    *random_state.REPLACEMENTS,
    *factories.REPLACEMENTS,
    *higher_order.REPLACEMENTS,
    *jagged.REPLACEMENTS,
    *new_parameters.REPLACEMENTS,
    *packing.REPLACEMENTS,
    *script_modules.REPLACEMENTS,
    *shortcuts.REPLACEMENTS,
    *single_parts.REPLACEMENTS,
    *size_arguments.REPLACEMENTS,
    *sparse_construction.REPLACEMENTS,
]
# Earlier releases of PyTorch lack some of these functions.
_REPLACEMENTS = [replacement for replacement in _REPLACEMENTS if hasattr(replacement.owner, replacement.name)]


@cache
def _while_faking(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """The function that takes the original's place. It is the same object in every trace."""

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if not current().decider.records:
            return original(*args, **kwargs)
        try:
            return replacement(original, *args, **kwargs)
        except Exception as error:
            note_if_accident(error)
            raise

    if (builtin := torch_private.find_script_builtin(original)) is not None:
        # A library that is imported meanwhile may compile a function that calls it.
        torch_private.register_script_builtin(either, builtin)
    return either


def stand_in_for(function: object) -> object | None:
    """What takes the place of one of PyTorch's functions that a model holds, as after `self.pool = F.avg_pool2d`."""
    return _stand_ins().get(id(function))


@cache
def _stand_ins() -> dict[int, object]:
    pairs = [(each.function, unpatched(each.owner, each.name)) for each in _REPLACEMENTS]
    return {id(original): _while_faking(function, original) for function, original in pairs}


def _divmod(number: int, divisor: int) -> tuple[int, int]:
    return number // divisor, number % divisor


def _from_math(number: TorchNumber, name: str) -> Any:
    return getattr(math, name)(number)


def _patch_for(replacement: Replacement) -> Patch:
    return Patch(replacement.owner, replacement.name, partial(_while_faking, replacement.function))


def _interpreting(original: Any) -> Callable[..., Any]:
    """A compiled class wraps its method in an object that has no hash."""
    return _while_faking(interpreter.call_compiled, getattr(original, "__func__", original))


def _patches() -> list[Patch]:
    patches = [*map(_patch_for, _REPLACEMENTS), *streams.PATCHES]
    patches += [*random_state.PATCHES, *jagged.PATCHES]
    patches += [Patch(*location, _interpreting) for location in torch_private.SCRIPT_CALLS]
    patches.append(Patch.fixed(torch.SymInt, "__divmod__", _divmod))
    for owner in torch.SymInt, torch.SymFloat:
        # NumPy's functions call a method of their own name on an object that they do not know.
        for name in "sqrt", "exp", "log", "log2", "log10":
            patches.append(Patch.fixed(owner, name, partialmethod(_from_math, name)))
    return patches


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    observer = trace_state().observer
    if observer is not None:
        observer.on_optimizer_step(optimizer)


def _correct_dynamo() -> None:
    """Dynamo lists functions by identity when it is imported, as the first optimizer does. It may have found ours."""
    for table in torch_private.dynamo_function_tables():
        for each in _REPLACEMENTS:
            ours = getattr(each.owner, each.name)
            if ours in table:
                table.setdefault(unpatched(each.owner, each.name), table[ours])


# What a trace needs of other libraries, by the module that it waits for.
LIBRARY_SETUPS = [
    (caches.LIBRARY, _set_up_caches),
    (experts.LIBRARY, _set_up_experts),
    (flash_attention.LIBRARY, _set_up_flash_attention),
    (flex_attention.LIBRARY, _set_up_flex_attention),
    (triton_kernels.LIBRARY, _set_up_triton),
]


def libraries_to_patch() -> list[str]:
    """The modules of `LIBRARY_SETUPS` that have been imported."""
    return [library for library, _ in LIBRARY_SETUPS if library in sys.modules]


def _set_up(undo: ExitStack) -> None:
    register_composites(undo, always=True)
    undo.callback(_correct_dynamo)
    if torch_private.is_dynamo_loaded():
        PATCHER.add_setup(_run_compiled_code_eagerly)
    if "torch.distributed.tensor" in sys.modules:
        # There may be a mesh from before the trace.
        PATCHER.add_setup(_set_up_dtensors)
    for library, setup in LIBRARY_SETUPS:
        if library in sys.modules:
            PATCHER.add_setup(setup)
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(lambda optimizer, *_: end_step(optimizer)).remove)


def _set_up_symbolic(undo: ExitStack) -> None:
    register_composites(undo, always=False)
    PATCHER.add(stand_ins.PATCHES)


PATCHER = Patcher(_patches(), _set_up)


def override_symbolic() -> None:
    """Add the composites for symbolic sizes. They wait for this, since they would cost a static trace a tenth more."""
    PATCHER.add_setup(_set_up_symbolic)


def _prepare_pytorch() -> None:
    """What is done once and stays."""
    # Optimizers and gradient clipping take their list operators only for these types.
    for types in torch_private.FOREACH_TYPE_LISTS:
        types.append(FakeTensor)
    # PyTorch lists its functions on first use, and must not find ours in their place then.
    torch_private.device_factories()
    _stand_ins()


_prepare_pytorch()
